#include "core/system.h"

#include <fcntl.h>
#include <glob.h>
#include <gnutls/crypto.h>
#include <isa-l/crc.h>
#include <isa-l/crc64.h>
#include <linux/magic.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/utsname.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <filesystem>

#include "core/check.h"
#include "core/fd.h"
#include "core/text.h"
#include "farblk/error.h"

namespace farblk {

std::string local_hostname() {
  utsname names{};
  return uname(&names) == 0 ? names.nodename : "";
}

Uuid random_uuid() {
  Uuid uuid;
  FARBLK_CHECK(TEMP_FAILURE_RETRY(getrandom(uuid.data(), uuid.size(), 0)) == sizeof uuid);
  return uuid;
}

Uuid uuid_from(std::string_view text) {
  std::array<std::byte, 32> hash{};
  FARBLK_CHECK(gnutls_hash_fast(GNUTLS_DIG_SHA256, text.data(), text.size(), hash.data()) == 0);
  Uuid uuid;
  std::copy_n(hash.begin(), uuid.size(), uuid.begin());
  // Version 8 of RFC 9562, which leaves the other bits to us.
  uuid[6] = (uuid[6] & std::byte{0x0f}) | std::byte{0x80};
  uuid[8] = (uuid[8] & std::byte{0x3f}) | std::byte{0x80};
  return uuid;
}

std::uint32_t crc32c(ConstBytes bytes, std::uint32_t previous) {
  // ISA-L only reads the buffer, though its signature says otherwise.
  auto* data = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  return ~crc32_iscsi(data, static_cast<int>(bytes.size()), ~previous);
}

std::uint64_t crc64(ConstBytes bytes) {
  return crc64_ecma_refl(0, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

bool is_dying(std::uint64_t process) {
  const std::string status = read_file("/proc/" + std::to_string(process) + "/status").value_or("");
  for (const std::string_view line : split(status, '\n')) {
    const std::string_view value = trim(line.substr(line.find(':') + 1));
    if (line.starts_with("State:") && value.starts_with('Z')) return true;
    if (line.starts_with("SigPnd:") || line.starts_with("ShdPnd:")) {
      if ((parse_number(value, 16).value_or(0) & (1U << (SIGKILL - 1))) != 0) return true;
    }
  }
  return false;
}

std::optional<std::string> read_file(const std::string& path, std::size_t limit) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  std::string text;
  std::array<char, 4096> block{};
  while (text.size() <= limit) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()));
    if (count < 0) return std::nullopt;
    if (count == 0) return text;
    text.append(block.data(), count);
  }
  errno = EFBIG;
  return std::nullopt;
}

void check_readable(const std::string& path) {
  const std::string action = "cannot read " + printable(path);
  struct stat status{};
  struct statfs filesystem{};
  if (access(path.c_str(), R_OK) != 0 || stat(path.c_str(), &status) != 0)
    throw Error(errno, action);
  if (!S_ISFIFO(status.st_mode)) return;
  if (statfs(path.c_str(), &filesystem) != 0 || filesystem.f_type != PIPEFS_MAGIC)
    throw Error(EINVAL, action, "it is a named pipe", "put a regular file in its place");
}

std::string read_named_file(const std::string& path) {
  check_readable(path);
  auto text = read_file(path);
  if (const int code = errno; !text) throw Error(code, "cannot read " + printable(path));
  return std::move(*text);
}

bool write_all(int file, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file, text.data(), text.size()));
    if (count < 0) return false;
    text.remove_prefix(count);
  }
  return true;
}

std::string read_attribute(const std::string& path) {
  return std::string(trim(read_file(path).value_or("")));
}

bool write_attribute(const std::string& path, std::string_view text) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  return file && write_all(file.get(), text);
}

std::string read_link(const std::string& path) {
  std::array<char, PATH_MAX> target{};
  return readlink(path.c_str(), target.data(), target.size() - 1) < 0 ? "" : target.data();
}

std::vector<std::string> paths_matching(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

std::vector<std::string> names_in_folder(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT)
    throw Error(error.value(), "cannot read the folder " + printable(folder));
  std::ranges::sort(names);
  return names;
}

int read_exactly(int file, Bytes into, std::uint64_t offset) {
  while (!into.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pread(file, into.data(), into.size(), static_cast<off_t>(offset)));
    if (count <= 0) return count == 0 ? EIO : errno;
    into = into.subspan(count);
    offset += count;
  }
  return 0;
}

}  // namespace farblk
