#include "nvme/error_log.h"

namespace farblk::nvme {

void ErrorLog::add(std::uint16_t queue, const Submission& command, Status status) {
  constexpr std::uint16_t kNoParticularField = 0xffff;
  const bool names_blocks = queue != 0 && command.opcode != nvme_cmd_dsm && !command.is_fabrics();
  const std::lock_guard lock(mutex_);
  entries_.push_front({.error_count = ++count_,
                       .sqid = queue,
                       .cmdid = command.id,
                       .status_field = static_cast<std::uint16_t>(status << 1),
                       .parm_error_location = kNoParticularField,
                       .lba = names_blocks ? command.first_block() : 0,
                       .nsid = command.is_fabrics() ? 0 : command.namespace_id,
                       .trtype = NVMF_TRTYPE_TCP});
  if (entries_.size() > kEntries) entries_.pop_back();
}

std::vector<std::byte> ErrorLog::page() const {
  std::vector<std::byte> bytes(kEntries * sizeof(nvme_error_log_page));
  auto next = bytes.begin();
  const std::lock_guard lock(mutex_);
  for (const nvme_error_log_page& entry : entries_)
    next = std::ranges::copy(as_wire(entry), next).out;
  return bytes;
}

std::uint64_t ErrorLog::count() const {
  const std::lock_guard lock(mutex_);
  return count_;
}

}  // namespace farblk::nvme
