#include "daemon/storage/target.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/openat2.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include "core/system.h"
#include "core/text.h"

namespace farblk {

Target::Target(std::string path, Fd handle) : path_(std::move(path)), handle_(std::move(handle)) {
  if (!handle_ || fstat(handle_.get(), &status_) != 0) {
    const int code = errno;
    throw Error(code, "cannot open " + printable(path_), {},
                code == ENOENT ? "check the path, or make an image with 'truncate -s SIZE'" : "");
  }
  if (!S_ISREG(status_.st_mode) && !is_device()) {
    throw Error(ENOTBLK, "cannot open " + printable(path_),
                "it is neither a regular file nor a block device");
  }
}

Target Target::at(const std::string& path) {
  return {path, Fd(::open(path.c_str(), O_PATH | O_CLOEXEC))};
}

Target Target::beneath(const std::string& folder, const std::string& subfolder,
                       const std::string& name) {
  std::string path = folder;
  Fd handle(::open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  for (const std::string& step : {subfolder, name}) {
    if (step.empty() || !handle) continue;
    path.append(path.ends_with('/') ? "" : "/").append(step);
    const open_how how{.flags = O_PATH | O_CLOEXEC,
                       .resolve = RESOLVE_BENEATH | RESOLVE_NO_MAGICLINKS};
    handle.reset(
        static_cast<int>(syscall(SYS_openat2, handle.get(), step.c_str(), &how, sizeof how)));
    if (!handle && errno == EXDEV) {
      throw Error(EXDEV, "cannot open " + printable(path), "it leads out of the search path");
    }
  }
  return {std::move(path), std::move(handle)};
}

Target Target::copy() const { return {path_, Fd(fcntl(handle_.get(), F_DUPFD_CLOEXEC, 0))}; }

std::string Target::key() const {
  return is_device() ? fmt::format("device:{}", status_.st_rdev)
                     : fmt::format("file:{}:{}", status_.st_dev, status_.st_ino);
}

Fd Target::open(int flags) const { return Fd(::open(pinned_path().c_str(), flags | O_CLOEXEC)); }

std::string Target::device_attribute(const std::string& name) const {
  if (!is_device()) return {};
  const auto text = read_file(
      fmt::format("/sys/dev/block/{}:{}/{}", major(status_.st_rdev), minor(status_.st_rdev), name));
  return std::string(trim(text.value_or("")));
}

std::uint64_t Target::queue_attribute(const std::string& name) const {
  const std::string folder = device_attribute("partition").empty() ? "queue/" : "../queue/";
  return parse_number(device_attribute(folder + name)).value_or(0);
}

}  // namespace farblk
