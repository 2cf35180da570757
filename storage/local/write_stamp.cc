#include "storage/local/write_stamp.h"

#include <fmt/format.h>

#include "core/system.h"
#include "core/text.h"
#include "storage/local/pinned_file.h"

namespace farblk {

std::string stamp_of_file(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return fmt::format("{}.{:09}", status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

std::string stamp_of_device(dev_t device) {
  constexpr std::size_t kSectorsWritten = 6, kSectorsDiscarded = 13;
  const std::string line = read_attribute(sysfs_folder(device) + "stat");
  auto counters = split(line, ' ');
  std::erase(counters, "");
  if (counters.size() <= kSectorsDiscarded) return {};
  return fmt::format(
      "{}:{}:{}", counters[kSectorsWritten], counters[kSectorsDiscarded],
      stamp_of_file(read_attribute(whole_disk_folder(device) + "loop/backing_file")));
}

}  // namespace farblk
