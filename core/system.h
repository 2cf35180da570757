// Small facts about the machine.
#pragma once

#include <ctime>
#include <optional>
#include <ratio>
#include <string>
#include <vector>

#include "farblk/types.h"

namespace farblk {

inline std::uint64_t microseconds_of(const timespec& time) {
  return time.tv_sec * std::micro::den + time.tv_nsec / std::milli::den;
}

std::string local_hostname();
Uuid random_uuid();
Uuid uuid_from(std::string_view text);  // The same for the same text, in every build.
std::uint32_t crc32c(ConstBytes bytes, std::uint32_t previous = 0);
std::uint64_t crc64(ConstBytes bytes);

// Whether the process was killed or is exiting. Disk I/O in flight can keep it so for long.
bool is_dying(std::uint64_t process);

// On failure, errno says why: EFBIG for a file over `limit`.
std::optional<std::string> read_file(const std::string& path, std::size_t limit = 16 << 20);
// For a file that a person has named or may have replaced. Both throw, also for a named pipe, whose
// reader would wait for ever. The pipe of a shell's <(...) has its writer, and is fine.
void check_readable(const std::string& path);
std::string read_named_file(const std::string& path);
bool write_all(int file, std::string_view text);  // On failure, errno says why.
// A value in sysfs or procfs, without its line end. Empty if there is none.
std::string read_attribute(const std::string& path);
bool write_attribute(const std::string& path, std::string_view text);  // errno says why not.
std::string read_link(const std::string& path);                        // Empty if it is none.
std::vector<std::string> paths_matching(const std::string& pattern);   // As the shell has them.
// Sorted, and none if the folder is missing. Throws if it cannot be read.
std::vector<std::string> names_in_folder(const std::string& folder);
// Returns 0 or an errno value, which is EIO if the file ends too soon.
int read_exactly(int file, Bytes into, std::uint64_t offset);

}  // namespace farblk
