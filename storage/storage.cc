#include "storage/storage.h"

#include <fmt/format.h>

#include "core/system.h"

namespace farblk {

std::string fit_disk_id(std::string text) {
  if (text.size() <= kMaxDiskIdSize) return text;
  const std::string digest = fmt::format("~{:08x}", crc32c(bytes_of(text)));
  text.resize(kMaxDiskIdSize - digest.size());
  return text + digest;
}

}  // namespace farblk
