#include "nvme/io_queue.h"

#include "core/log.h"

namespace farblk::nvme {
namespace {

constexpr std::chrono::seconds kIoTick{1};
constexpr Status kOutOfRange = refusal(NVME_SC_LBA_RANGE);

// Returns whether the blocks are on the disk.
bool aim(Io& io, std::uint64_t first, std::uint64_t count, const Geometry& geometry) {
  io.offset = first * geometry.block_size;
  io.length = count * geometry.block_size;
  return fits(first, count, geometry.size / geometry.block_size);
}

std::uint32_t ranges_in(const Submission& entry) { return (entry.dword10 & 0xff) + 1; }

nvme_dsm_range range_of(const Command& command, std::uint32_t index) {
  return from_wire<nvme_dsm_range>(command.buffer.subspan(index * sizeof(nvme_dsm_range)));
}

// The errors of a disk are not to be retried: a second flush may succeed although data is lost.
Status status_of(const Io& io) {
  switch (io.error) {
    case 0:
      return kSuccess;
    case ECANCELED:
      return kSendAgain;
    case EPERM:
      return refusal(NVME_SC_RESERVATION_CONFLICT);
    case ENOSPC:
    case EDQUOT:
      return refusal(NVME_SC_CAP_EXCEEDED);
    default:
      return refusal(io.kind == IoKind::read ? NVME_SC_READ_ERROR : NVME_SC_WRITE_FAULT,
                     NVME_SCT_MEDIA);
  }
}

}  // namespace

IoQueue::IoQueue(SystemLoop& loop, Setup setup)
    : loop_(loop),
      setup_(std::move(setup)),
      id_(setup_.queue.id),
      queue_(loop, std::move(setup_.queue), *this),
      tick_(loop, [this] { on_tick(); }) {
  setup_.disk->on_withdrawn = [this] { close(); };
  queue_.accept(setup_.connect_id, setup_.controller_id);
}

Geometry IoQueue::geometry() const {
  Geometry geometry = in_blocks(setup_.disk->geometry());
  geometry.read_only |= setup_.read_only;
  return geometry;
}

Status IoQueue::prepare(Command& command) {
  const Submission& entry = command.entry;
  if (!tick_.is_running()) tick_.start(kIoTick);
  switch (entry.opcode) {
    case nvme_cmd_flush:
      command.kind = IoKind::flush;
      break;
    case nvme_cmd_write:
      command.kind = IoKind::write;
      break;
    case nvme_cmd_read:
      command.kind = IoKind::read;
      break;
    case nvme_cmd_write_zeroes:
      command.kind = IoKind::zero;
      break;
    case nvme_cmd_dsm:
      command.kind = IoKind::trim;
      break;
    default:
      return entry.is_fabrics() ? kOutOfSequence : kInvalidOpcode;
  }
  const bool is_flush = command.kind == IoKind::flush;
  if (entry.namespace_id != kNamespaceId && !(is_flush && entry.namespace_id == NVME_NSID_ALL))
    return refusal(NVME_SC_INVALID_NS);
  command.offset = command.length = 0;
  command.fua = false;
  if (is_flush) return kSuccess;

  const Geometry disk = geometry();
  if (modifies(command.kind) && disk.read_only) return refusal(NVME_SC_NS_WRITE_PROTECTED);
  if (command.kind == IoKind::trim) {
    command.transfer = ranges_in(entry) * sizeof(nvme_dsm_range);
    return kSuccess;
  }
  if (!aim(command, entry.first_block(), (entry.dword12 & 0xffff) + 1, disk)) return kOutOfRange;
  command.fua = modifies(command.kind) && (entry.dword12 & kForceUnitAccess) != 0;
  if (moves_data(command.kind))
    command.transfer = std::min<std::uint64_t>(command.length, UINT32_MAX);
  return kSuccess;
}

void IoQueue::execute(Command& command) {
  command.data = moves_data(command.kind) ? command.buffer.data() : nullptr;
  if (command.kind != IoKind::trim) return submit(command);
  constexpr std::uint32_t kDeallocate = 4;  // Anything else is a mere hint.
  if ((command.entry.dword11 & kDeallocate) == 0) return queue_.answer(command, kSuccess);
  const Geometry disk = geometry();
  for (std::uint32_t index = 0; index < ranges_in(command.entry); ++index) {
    const nvme_dsm_range range = range_of(command, index);
    if (!aim(command, range.slba, range.nlb, disk)) return queue_.answer(command, kOutOfRange);
  }
  command.step = 0;
  trim_next_range(command);
}

void IoQueue::trim_next_range(Command& command) {
  while (command.step < ranges_in(command.entry)) {
    const nvme_dsm_range range = range_of(command, command.step++);
    if (aim(command, range.slba, range.nlb, geometry()) && range.nlb != 0) return submit(command);
  }
  queue_.answer(command, kSuccess);
}

void IoQueue::submit(Command& command) {
  command.executor = this;
  command.error = 0;
  command.admitted = without_room_since_;
  command.done = [](Io& io) {
    auto& ended = static_cast<Command&>(io);
    static_cast<IoQueue*>(ended.executor)->on_done(ended);
  };
  setup_.disk->submit(command);
}

void IoQueue::on_done(Command& command) {
  // The host goes to another gateway only when it loses this one.
  if (command.error == kNotServedHere || command.error == ESHUTDOWN) close();
  if (command.kind == IoKind::trim && command.error == 0 && !is_closed_)
    return trim_next_range(command);
  queue_.answer(command, status_of(command));
}

bool IoQueue::is_held_up(bool is_write) {
  GatedDisk& disk = *setup_.disk;
  return disk.is_at_its_limit() || (is_write && (!disk.may_write() || disk.lacks_room()));
}

void IoQueue::on_failure(const Command& command, Status status) {
  setup_.errors->add(id_, command.entry, status);
  log::debug("{}: command {:#04x} has failed with status {:#x}", queue_.label(),
             command.entry.opcode, status);
}

void IoQueue::on_tick() {
  if (setup_.disk->lacks_room()) {
    last_without_room_ = loop_.now();
    if (!without_room_since_) without_room_since_ = loop_.now();
  } else if (loop_.now() - last_without_room_ > 2 * kIoTick) {
    without_room_since_.reset();
  }
  const TimePoint due = loop_.now() - kLongestHold;
  queue_.hand_back(due);
  setup_.disk->cancel_unstarted(
      [due](const Io& io) { return static_cast<const Command&>(io).arrival < due; });
  if (queue_.has_commands() || without_room_since_) tick_.start(kIoTick);
}

// The host may send its writes again on another queue of this controller, which evicts nobody.
void IoQueue::on_giving_up() {
  GatedDisk& disk = *setup_.disk;
  if (disk.has_writes()) disk.hold_others();
  disk.refuse_writes(ECANCELED, [&disk] { disk.release_others(); });
}

void IoQueue::close() {
  if (std::exchange(is_closed_, true)) return;
  on_giving_up();
  queue_.close();
  tick_.cancel();
  setup_.disk->close(setup_.ended);
}

}  // namespace farblk::nvme
