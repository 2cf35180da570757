#include "transport/rdma/server_link.h"

#include "core/log.h"

namespace farblk::rdma {
namespace {

// More would hold up the answer that carries it for longer than a work request takes.
constexpr std::uint32_t kLargestCarriedRead = 16 << 10;

// Broadcom's library refuses a send with invalidate, or turns it into an invalid work request.
bool can_send_with_invalidate(const Device& device) {
  constexpr std::uint32_t kBroadcom = 0x14E4;
  return device.attributes().vendor_id != kBroadcom;
}

}  // namespace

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

SlotPlan::SlotPlan(const Welcome& welcome, bool is_farblk, MemoryBudget memory)
    : geometry(rtrs::Geometry::of(welcome.limits)),
      is_for_farblk(is_farblk),
      has_checksums(is_farblk && (welcome.features & kFeatureChecksum) != 0),
      budget(std::move(memory)) {}

BufferDescriptor SlotPlan::open_slots(Path& path) const {
  path.reservation.emplace(budget.in_use, geometry.total_size(), budget.limit);
  const ExposedRegion& slots = path.expose(std::make_shared<Region>(geometry.total_size()));
  if (has_checksums) {
    path.per_slot.emplace(path.domain.get(), geometry.limits.queue_depth,
                          sizeof(rtrs::ResponseNote));
  }
  for (std::size_t i = 1; i < path.connections.size(); ++i) path.connections[i].start_receiving(0);
  const Bytes memory = slots.region->bytes();
  return {address_of(memory), static_cast<std::uint32_t>(memory.size()), slots.registration->rkey};
}

RdmaServerLink::RdmaServerLink(SystemLoop& loop, Path::Pointer path, LinkInfo info, SlotPlan plan,
                               Refuse refuse, ServerLinkEvents& events, Chore steps)
    : events_(events),
      plan_(std::move(plan)),
      refuse_(std::move(refuse)),
      requests_(plan_.geometry.limits.queue_depth),
      endpoint_(loop, std::move(path), std::move(info), *this, steps) {
  endpoint_.set_established();
}

void RdmaServerLink::adopt_slots() {
  const Path& path = endpoint_.path();
  slots_ = path.exposed.front()->region;
  slots_key_ = path.exposed.front()->registration->lkey;
  if (plan_.is_for_farblk || !invalidates_ || can_send_with_invalidate(*path.device)) return;
  invalidates_ = false;
  log::warning(
      "RDMA client {}: {} cannot invalidate a kernel client's keys, so the client must. Linux 6.12 "
      "does; on 6.1 and earlier its reads will hang",
      info().peer_address, path.device->name());
}

void RdmaServerLink::on_build_failed(const Error& error) {
  refuse_(endpoint_.release(), {RefusalCode::out_of_resources, "on the server", error.what()});
  endpoint_.fail_later(error);
}

Bytes RdmaServerLink::data_of(std::uint32_t slot, std::size_t size) const {
  return slots_->bytes().subspan(std::size_t{slot} * plan_.geometry.slot_size, size);
}

void RdmaServerLink::on_immediate(QueuePair& from, std::uint32_t value, ConstBytes /*note*/) {
  if (rtrs::type_of(value) != rtrs::ImmediateType::request) {
    throw breach("it sent unknown immediate data");
  }
  if (!slots_) throw breach("it sent a request before it had slots");
  rtrs::HeaderCopy header;
  const auto request =
      rtrs::parse_request(value, slots_->bytes(), plan_.geometry, plan_.has_checksums, header);
  if (!request) throw breach("it sent a malformed request");
  OpenRequest& open = requests_[request->slot];
  if (open.connection != nullptr) throw breach("it reused a slot that is in flight");
  open = {&from, request->target, request->invalidate_target && invalidates_};
  events_.on_request({.slot = request->slot,
                      .direction = request->is_read ? Direction::read : Direction::write,
                      .header = request->header,
                      .data = data_of(request->slot, request->data_size),
                      .checksum = request->checksum,
                      .target = request->target});
}

void RdmaServerLink::on_message(ConstBytes message) {
  const auto body = rtrs::body_of(rtrs::MessageType::control, message);
  if (!body || body->size() > kMaxControlSize || !plan_.is_for_farblk) {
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
  if (!open.invalidate_target && !plan_.has_checksums) {
    endpoint_.send(connection, data);  // The data and the completion in one work request.
    return;
  }
  data.opcode = IBV_WR_RDMA_WRITE;
  // A key must be invalidated between a read's data and its answer, so these two cannot travel
  // together. But the data can travel with the answer to the request before.
  const bool is_carried = data.piece_count == 0 || (open.target.length <= kLargestCarriedRead &&
                                                    connection.write_with_last_immediate(data));
  if (!is_carried) endpoint_.send(connection, data);
  // Also after an error: older kernels never complete a read whose key was not invalidated.
  if (open.invalidate_target) {
    endpoint_.send(connection, {.opcode = IBV_WR_SEND_WITH_INV, .remote_key = open.target.key});
  }
  endpoint_.send(connection, plan_.has_checksums ? checksum_note(response, immediate)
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
