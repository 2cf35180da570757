#include "nvme/admin_commands.h"

#include <algorithm>

namespace farblk::nvme {

AdminCommands::AdminCommands(const Setup& setup)
    : setup_(setup), events_(setup.queue), keep_alive_(setup.applicant.connect.keep_alive) {
  if (setup_.disk == nullptr) return;
  size_ = geometry().size;
  is_preferred_ = setup_.disk->is_preferred();
}

Status AdminCommands::prepare(Command& command) const {
  const Submission& entry = command.entry;
  switch (entry.opcode) {
    case nvme_admin_identify:
      command.transfer = NVME_IDENTIFY_DATA_SIZE;
      return kSuccess;
    case nvme_admin_get_log_page: {
      const std::uint64_t dwords = (entry.dword10 >> 16 | entry.dword11 << 16) + std::uint64_t{1};
      command.transfer = std::min<std::uint64_t>(4 * dwords, UINT32_MAX);
      return kSuccess;
    }
    case nvme_admin_abort_cmd:
    case nvme_admin_set_features:
    case nvme_admin_get_features:
    case nvme_admin_async_event:
    case nvme_admin_keep_alive:
      return kSuccess;
    default:
      return kInvalidOpcode;
  }
}

void AdminCommands::execute(Command& command) {
  const Submission entry = command.entry;
  Queue& queue = setup_.queue;
  switch (entry.opcode) {
    case nvme_admin_identify:
      return answer_with(command, identify(entry), 0);
    case nvme_admin_get_log_page: {
      constexpr std::uint32_t kKeepsEvent = 1 << 15;
      answer_with(command, read_log(entry), std::uint64_t{entry.dword13} << 32 | entry.dword12);
      if ((entry.dword10 & kKeepsEvent) == 0) events_.on_log_read(entry.dword10 & 0xff);
      return;
    }
    case nvme_admin_set_features: {
      const Status status = set_feature(entry);
      return queue.answer(command, status, feature(entry.dword10 & 0xff).value_or(0));
    }
    case nvme_admin_get_features: {
      const auto value = feature(entry.dword10 & 0xff);
      return queue.answer(command, value ? kSuccess : kInvalidField, value.value_or(0));
    }
    case nvme_admin_async_event:
      return events_.take_request(command);
    case nvme_admin_keep_alive:
      queue.answer(command, kSuccess);
      return events_.on_keep_alive();
    default:
      constexpr std::uint64_t kNotAborted = 1;
      return queue.answer(command, kSuccess, kNotAborted);
  }
}

// What a page lacks reads as zeroes.
void AdminCommands::answer_with(Command& command, const Outcome& outcome, std::uint64_t offset) {
  const Page* page = std::get_if<Page>(&outcome);
  if (page == nullptr) return setup_.queue.answer(command, std::get<Status>(outcome));
  if (offset > page->size() || offset % 4 != 0) return setup_.queue.answer(command, kInvalidField);
  std::ranges::fill(command.buffer, std::byte{0});
  std::copy_n(page->data() + offset,
              std::min<std::size_t>(page->size() - offset, command.buffer.size()),
              command.buffer.begin());
  setup_.queue.answer(command, kSuccess);
}

AdminCommands::Outcome AdminCommands::identify(const Submission& entry) {
  const auto* disk = setup_.disk != nullptr ? &setup_.disk->description() : nullptr;
  const std::uint8_t subject = entry.dword10 & 0xff;
  if (subject == NVME_IDENTIFY_CNS_CTRL)
    return describe_controller(setup_.controller_id, setup_.applicant.connect.subsystem_nqn, disk);
  if (disk == nullptr) return kInvalidField;
  const bool is_ours = entry.namespace_id == kNamespaceId;
  const Status unknown_namespace = refusal(NVME_SC_INVALID_NS);
  switch (subject) {
    case NVME_IDENTIFY_CNS_NS:
      return is_ours ? Outcome(describe_namespace(*disk, geometry())) : unknown_namespace;
    case NVME_IDENTIFY_CNS_NS_ACTIVE_LIST:
      return namespace_list(entry.namespace_id < kNamespaceId);
    case NVME_IDENTIFY_CNS_NS_DESC_LIST:
      return is_ours ? Outcome(namespace_identifiers(*disk)) : unknown_namespace;
    case NVME_IDENTIFY_CNS_CSI_CTRL:
      return entry.dword11 >> 24 == 0 ? Outcome(command_limits(geometry())) : kInvalidField;
    default:
      return kInvalidField;
  }
}

AdminCommands::Outcome AdminCommands::read_log(const Submission& entry) {
  const Status unknown_log = refusal(NVME_SC_INVALID_LOG_PAGE, NVME_SCT_CMD_SPECIFIC);
  const std::uint8_t log = entry.dword10 & 0xff;
  if (log == NVME_LOG_LID_ERROR) return setup_.errors.page();
  if (setup_.disk == nullptr) {
    if (log != NVME_LOG_LID_DISCOVER) return unknown_log;
    // The later pieces are those of the log whose beginning the host has.
    if (subsystems_.empty() || entry.dword12 == 0) subsystems_ = list_subsystems();
    return subsystems_;
  }
  switch (log) {
    case NVME_LOG_LID_SMART:
      return health_log(setup_.disk->health(), setup_.errors.count());
    case NVME_LOG_LID_FW_SLOT:
      return firmware_log();
    case NVME_LOG_LID_CHANGED_NS:
      return namespace_list(std::exchange(has_changed_size_, false));
    case NVME_LOG_LID_CMD_EFFECTS:
      return effects_log();
    case NVME_LOG_LID_ANA: {
      constexpr std::uint32_t kOnlyGroups = 1 << 8;
      has_read_path_log_ = true;
      look_for_changes();
      return path_log(is_preferred_, events_.count_of(Events::Kind::path_changed),
                      (entry.dword10 & kOnlyGroups) == 0);
    }
    default:
      return unknown_log;
  }
}

Page AdminCommands::list_subsystems() const {
  const Applicant& applicant = setup_.applicant;
  return discovery_log(setup_.subsystems.discover(applicant.peer), applicant.listener,
                       applicant.proof != nullptr);
}

void AdminCommands::look_for_changes() {
  if (setup_.disk == nullptr) {
    if (events_.mask() == 0 || subsystems_.empty()) return;
    if (Page now = list_subsystems(); std::exchange(subsystems_, now) != now)
      events_.raise(Events::Kind::subsystems_changed);
    return;
  }
  if (const std::uint64_t size = geometry().size; std::exchange(size_, size) != size) {
    has_changed_size_ = true;
    events_.raise(Events::Kind::namespace_changed);
  }
  if (const bool is_preferred = setup_.disk->is_preferred();
      std::exchange(is_preferred_, is_preferred) != is_preferred)
    events_.raise(Events::Kind::path_changed);
}

Status AdminCommands::set_feature(const Submission& entry) {
  constexpr std::uint32_t kSave = 1U << 31;
  const std::uint8_t id = entry.dword10 & 0xff;
  const std::uint32_t value = entry.dword11;
  if (!feature(id)) return kInvalidField;
  if ((entry.dword10 & kSave) != 0)
    return refusal(NVME_SC_FEATURE_NOT_SAVEABLE, NVME_SCT_CMD_SPECIFIC);
  switch (id) {
    case NVME_FEAT_FID_NUM_QUEUES:
      io_queues_ =
          std::min<std::uint32_t>(std::min(value & 0xffff, value >> 16) + 1, kMostIoQueues);
      return kSuccess;
    case NVME_FEAT_FID_ASYNC_EVENT:
      events_.set_mask(value);
      return kSuccess;
    case NVME_FEAT_FID_KATO:
      keep_alive_ = std::chrono::milliseconds(value);
      return kSuccess;
    default:
      return value == feature(id) ? kSuccess
                                  : refusal(NVME_SC_FEATURE_NOT_CHANGEABLE, NVME_SCT_CMD_SPECIFIC);
  }
}

std::optional<std::uint32_t> AdminCommands::feature(std::uint8_t id) const {
  if (id == NVME_FEAT_FID_ASYNC_EVENT) return events_.mask();
  if (id == NVME_FEAT_FID_KATO) return keep_alive_.count();
  if (setup_.disk == nullptr) return std::nullopt;
  if (id == NVME_FEAT_FID_NUM_QUEUES) return (io_queues_ - 1U) * 0x10001;  // In both halves.
  if (id == NVME_FEAT_FID_VOLATILE_WC) return 1;
  return std::nullopt;
}

}  // namespace farblk::nvme
