#include "core/process/locations.h"

#include <dirent.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/process/state_file.h"
#include "core/system.h"

namespace farblk {
namespace {

constexpr std::string_view kSocketSuffix = ".sock";

std::string environment(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

// In a place such as /tmp, someone else could have made the folder first.
void require_own_folder(const std::string& folder) {
  struct stat status{};
  if (lstat(folder.c_str(), &status) == 0 && status.st_uid != geteuid() && status.st_uid != 0) {
    throw Error(EPERM, "cannot use the folder " + folder, "it belongs to another user",
                "name a socket with --control");
  }
}

}  // namespace

std::string runtime_folder() {
  if (std::string chosen = environment("FARBLK_RUNTIME_DIR"); !chosen.empty()) return chosen;
  if (geteuid() == 0) return kSystemRuntimeFolder;
  const std::string base = environment("XDG_RUNTIME_DIR");
  return base.empty() ? fmt::format("/tmp/farblk-{}", geteuid()) : base + "/farblk";
}

std::string default_control_socket(std::string_view name) {
  const std::string folder = runtime_folder();
  make_private_folder(folder);
  require_own_folder(folder);
  std::string file = to_file_name(name);
  if (folder.size() + 1 + file.size() + kSocketSuffix.size() >= sizeof(sockaddr_un::sun_path)) {
    file = fmt::format("{}~{:08x}", file.substr(0, 12), crc32c(bytes_of(name)));
  }
  return fmt::format("{}/{}{}", folder, file, kSocketSuffix);
}

std::vector<std::string> find_control_sockets() {
  const std::string folder = runtime_folder();
  require_own_folder(folder);
  std::vector<std::string> sockets;
  const auto close_listing = [](DIR* listing) { closedir(listing); };
  const std::unique_ptr<DIR, decltype(close_listing)> listing(opendir(folder.c_str()));
  if (!listing) return sockets;
  while (const dirent* entry = readdir(listing.get())) {
    // The lock file tells a control socket from an NBD socket that someone put beside it.
    const std::string path = fmt::format("{}/{}", folder, static_cast<const char*>(entry->d_name));
    struct stat status{};
    if (lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode) &&
        access((path + ".lock").c_str(), F_OK) == 0) {
      sockets.push_back(path);
    }
  }
  std::ranges::sort(sockets);
  return sockets;
}

std::string default_state_folder() {
  if (geteuid() == 0) return "/var/lib/farblk";
  if (const std::string base = environment("XDG_STATE_HOME"); !base.empty())
    return base + "/farblk";
  const std::string home = environment("HOME");
  if (home.empty()) {
    throw Error(ENOENT, "cannot choose a state directory", "HOME is not set",
                "name one with --state-dir");
  }
  return home + "/.local/state/farblk";
}

std::string folder_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, std::max<std::size_t>(slash, 1));
}

std::string file_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

}  // namespace farblk
