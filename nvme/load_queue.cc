#include "nvme/load_queue.h"

#include <numeric>

namespace farblk::nvme {
namespace {

int error_of(Status status) {
  switch (status & 0x7ff) {
    case kSuccess:
      return 0;
    case NVME_SC_CAP_EXCEEDED:
      return ENOSPC;
    case NVME_SC_NS_WRITE_PROTECTED:
    case NVME_SC_RESERVATION_CONFLICT:
      return EPERM;
    default:
      return EIO;
  }
}

}  // namespace

LoadQueue::LoadQueue(SystemLoop& loop, Fd socket, Terms terms)
    : terms_(std::move(terms)),
      completer_(loop),
      slots_(terms_.depth),
      free_ids_(terms_.depth),
      pdus_(loop, {{std::move(socket)}}, *this) {
  std::iota(free_ids_.begin(), free_ids_.end(), 0);
}

void LoadQueue::submit(Io& io) {
  if (!pdus_.takes_input()) return completer_.finish_later(io, ECONNRESET);
  if (!moves_data(io.kind) && io.kind != IoKind::flush) return completer_.finish_later(io, ENOTSUP);
  free_ids_.empty() ? waiting_.push_back(io) : send_command(io);
}

void LoadQueue::send_command(Io& io) {
  Submission entry{.opcode = nvme_cmd_flush, .id = free_ids_.back(), .namespace_id = kNamespaceId};
  free_ids_.pop_back();
  if (moves_data(io.kind)) {
    const std::uint64_t first = io.offset / terms_.geometry.block_size;
    entry.opcode = io.kind == IoKind::read ? nvme_cmd_read : nvme_cmd_write;
    entry.data_length = io.length;
    entry.dword10 = first;
    entry.dword11 = first >> 32;
    entry.dword12 = (io.length / terms_.geometry.block_size - 1) | (io.fua ? kForceUnitAccess : 0);
  }
  const bool brings_data = io.kind == IoKind::write && io.length <= terms_.capsule_data;
  if (brings_data) entry.data_place = kDataInCapsule;
  pdus_.send(CommandPdu{.entry = entry}, {io.data, brings_data ? io.length : 0});
  slots_[entry.id] = {&io, brings_data ? pdus_.stream().written_bytes() : 0};
}

bool LoadQueue::on_pdu(const Pdu& pdu) {
  if (pdu.type == PduType::response) return take_response(from_wire<ResponsePdu>(pdu.header));
  pdu.type == PduType::data_to_host || pdu.type == PduType::ready_for_data ? take_data_pdu(pdu)
                                                                           : fail(EPROTO);
  return true;
}

LoadQueue::Slot* LoadQueue::slot_of(std::uint16_t id) {
  if (id < slots_.size() && slots_[id].io != nullptr) return &slots_[id];
  fail(EPROTO);
  return nullptr;
}

bool LoadQueue::take_response(const ResponsePdu& response) {
  const Slot* slot = slot_of(response.id);
  // The answer can overtake the news that the write has been sent.
  waits_for_send_ = slot != nullptr && slot->lent_until > pdus_.stream().sent_bytes();
  if (slot == nullptr || waits_for_send_) return false;
  const Status status = response.shifted_status >> 1;
  if (status != kSendAgain) {
    finish(response.id, error_of(status));
    return true;
  }
  free_ids_.push_back(response.id);
  send_command(*slot->io);
  return true;
}

void LoadQueue::take_data_pdu(const Pdu& pdu) {
  const auto piece = from_wire<DataPdu>(pdu.header);
  Slot* slot = slot_of(piece.id);
  if (slot == nullptr) return;
  const bool is_read = pdu.type == PduType::data_to_host;
  if (slot->io->kind != (is_read ? IoKind::read : IoKind::write) || piece.length == 0 ||
      !fits(piece.offset, piece.length, slot->io->length) ||
      pdu.data_length != (is_read ? piece.length : 0)) {
    return fail(EPROTO);
  }
  Bytes data(slot->io->data + piece.offset, piece.length);
  if (is_read) {
    if ((pdu.flags & kIsSuccess) != 0) ends_with_its_data_ = piece.id;
    return pdus_.receive(data);
  }
  for (std::uint32_t offset = piece.offset; !data.empty();) {
    const std::uint32_t length = std::min<std::size_t>(data.size(), terms_.longest_data_pdu);
    const std::uint8_t flags = length == data.size() ? kIsLast : 0;
    pdus_.send(DataPdu{{PduType::data_to_target, flags}, piece.id, piece.tag, offset, length},
               data.first(length));
    offset += length;
    data = data.subspan(length);
  }
  slot->lent_until = pdus_.stream().written_bytes();
}

void LoadQueue::on_data(bool /*is_intact*/) {
  if (const auto id = std::exchange(ends_with_its_data_, std::nullopt)) finish(*id, 0);
}

void LoadQueue::on_sent() {
  if (waits_for_send_) pdus_.stream().wake();
}

void LoadQueue::finish(std::uint16_t id, int error) {
  Io& io = *std::exchange(slots_[id].io, nullptr);
  free_ids_.push_back(id);
  if (Io* next = waiting_.pop_front()) send_command(*next);
  io.finish(error);
}

void LoadQueue::fail(int error) {
  pdus_.stream().close();
  for (const Slot& slot : std::exchange(slots_, {})) {
    if (slot.io != nullptr) completer_.finish_later(*slot.io, error);
  }
  while (Io* io = waiting_.pop_front()) completer_.finish_later(*io, error);
}

}  // namespace farblk::nvme
