#include "transport/rdma/server_link.h"

namespace farblk::rdma {

MemoryBudget MemoryBudget::of(const ListenParameters& parameters) {
  return {parameters.registered_bytes ? parameters.registered_bytes
                                      : std::make_shared<std::atomic<std::uint64_t>>(0),
          parameters.server.max_registered_bytes};
}

void check_can_serve(const ServerOptions& options) {
  if (!is_valid(options.limits)) {
    throw Error(EINVAL, "cannot serve over RDMA", "RTRS cannot address that many slots",
                "lower the queue depth");
  }
  const std::size_t size = rtrs::Geometry::of(options.limits).total_size();
  const Reservation trial(std::make_shared<std::atomic<std::uint64_t>>(0), size,
                          options.max_registered_bytes);
  constexpr std::size_t kQueuesAndMessages = 512 << 10;
  check_locked_memory(size + kQueuesAndMessages);
}

RdmaServerLink::RdmaServerLink(UringLoop& loop, Path::Pointer path, LinkInfo info,
                               const Welcome& welcome, bool is_farblk, ServerLinkEvents& events)
    : events_(events),
      geometry_(rtrs::Geometry::of(welcome.limits)),
      is_farblk_(is_farblk),
      has_checksums_(is_farblk && (welcome.features & kFeatureChecksum) != 0),
      requests_(welcome.limits.queue_depth),
      endpoint_(loop, std::move(path), std::move(info), *this) {}

BufferDescriptor RdmaServerLink::open_slots(const MemoryBudget& budget) {
  Path& path = endpoint_.path();
  path.reservation.emplace(budget.in_use, geometry_.total_size(), budget.limit);
  const Bytes memory = slots_.emplace(geometry_.total_size()).bytes();
  const Registration& registration =
      path.registrations.emplace_back(register_memory(path.domain.get(), memory, Access::remote));
  slots_key_ = registration->lkey;
  if (has_checksums_) {
    path.per_slot.emplace(path.domain.get(), requests_.size(), sizeof(rtrs::ResponseNote));
  }
  for (std::size_t i = 1; i < path.connections.size(); ++i) path.connections[i].start_receiving(0);
  return {address_of(memory), static_cast<std::uint32_t>(memory.size()), registration->rkey};
}

Bytes RdmaServerLink::data_of(std::uint32_t slot, std::size_t size) const {
  return slots_->bytes().subspan(std::size_t{slot} * geometry_.slot_size, size);
}

void RdmaServerLink::on_immediate(QueuePair& from, std::uint32_t value, ConstBytes /*note*/) {
  if (rtrs::type_of(value) != rtrs::ImmediateType::request) {
    throw breach("it sent unknown immediate data");
  }
  rtrs::HeaderCopy header;
  const auto request =
      rtrs::parse_request(value, slots_->bytes(), geometry_, has_checksums_, header);
  if (!request) throw breach("it sent a malformed request");
  OpenRequest& open = requests_[request->slot];
  if (open.connection != nullptr) throw breach("it reused a slot that is in flight");
  open = {&from, request->target, request->invalidate_target};
  events_.on_request({.slot = request->slot,
                      .direction = request->is_read ? Direction::read : Direction::write,
                      .header = request->header,
                      .data = data_of(request->slot, request->data_size),
                      .checksum = request->checksum,
                      .target = request->target});
}

void RdmaServerLink::on_message(ConstBytes message) {
  const auto body = rtrs::body_of(rtrs::MessageType::control, message);
  if (!body || body->size() > kMaxControlSize || !is_farblk_) {
    throw breach("it sent an unknown message");
  }
  events_.on_control(*body);
}

void RdmaServerLink::respond(const LinkResponse& response) {
  if (!endpoint_.is_open()) return;
  const OpenRequest open = std::exchange(requests_[response.slot], {});
  FARBLK_CHECK(open.connection != nullptr);
  QueuePair& connection = *open.connection;
  const std::uint32_t immediate =
      rtrs::response_immediate(response.slot, response.status, open.invalidate_target);

  Send data{.immediate = immediate};
  if (response.status == 0 && open.target.length > 0) {
    data.remote_address = open.target.address;
    data.remote_key = open.target.key;
    data.add(piece_of(data_of(response.slot, open.target.length), slots_key_));
  }
  if (!open.invalidate_target && !has_checksums_) {
    endpoint_.send(connection, data);  // The data and the completion in one work request.
    return;
  }
  data.opcode = IBV_WR_RDMA_WRITE;
  if (data.piece_count > 0) endpoint_.send(connection, data);
  // Also after an error: older kernels never complete a read whose key was not invalidated.
  if (open.invalidate_target) {
    endpoint_.send(connection, {.opcode = IBV_WR_SEND_WITH_INV, .remote_key = open.target.key});
  }
  endpoint_.send(connection, has_checksums_ ? checksum_note(response, immediate)
                                            : Send{.immediate = immediate});
}

Send RdmaServerLink::checksum_note(const LinkResponse& response, std::uint32_t immediate) {
  const rtrs::ResponseNote note{static_cast<std::uint16_t>(rtrs::MessageType::checksum),
                                static_cast<std::uint16_t>(response.slot), response.checksum};
  const BufferArray& notes = *endpoint_.path().per_slot;
  std::memcpy(notes[response.slot].data(), &note, sizeof note);
  return Send{.opcode = IBV_WR_SEND_WITH_IMM, .immediate = immediate}.add(
      notes.piece(response.slot, sizeof note));
}

}  // namespace farblk::rdma
