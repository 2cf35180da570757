#include "transport/rdma/client_link.h"

namespace farblk::rdma {

RdmaClientLink::RdmaClientLink(UringLoop& loop, Path::Pointer path, ClientLinkEvents& events)
    : events_(events), endpoint_(loop, std::move(path), {}, *this) {}

void RdmaClientLink::add_memory(Bytes memory) {
  if (!endpoint_.is_open()) return;
  if (!is_registering_) {
    unregistered_.push_back(memory);
    return;
  }
  try {
    add_registration(memory);
  } catch (const Error& error) {
    close();
    endpoint_.fail_later(error);
  }
}

void RdmaClientLink::remove_memory(Bytes memory) {
  if (!endpoint_.is_open()) return;
  std::erase_if(unregistered_, [&](Bytes entry) { return entry.data() == memory.data(); });
  std::erase_if(endpoint_.path().registrations,
                [&](const Registration& entry) { return entry->addr == memory.data(); });
}

std::uint32_t RdmaClientLink::key_of(Bytes memory) const {
  const ibv_mr* registration = endpoint_.is_open() ? registration_of(memory) : nullptr;
  return registration == nullptr ? 0 : registration->rkey;
}

void RdmaClientLink::register_buffers() {
  is_registering_ = true;
  for (const Bytes memory : std::exchange(unregistered_, {})) add_registration(memory);
}

void RdmaClientLink::add_registration(Bytes memory) {
  Path& path = endpoint_.path();
  path.registrations.push_back(register_memory(path.domain.get(), memory, Access::remote));
}

const ibv_mr* RdmaClientLink::registration_of(ConstBytes memory) const {
  for (const Registration& entry : endpoint_.path().registrations) {
    if (contains({static_cast<std::byte*>(entry->addr), entry->length}, memory)) return entry.get();
  }
  return nullptr;
}

void RdmaClientLink::start(const rtrs::Acceptance& accepted, rtrs::InfoResponse response) {
  Path& path = endpoint_.path();
  path.per_slot.emplace(path.domain.get(), response.slots.size(), rtrs::kMaxTrailerSize);
  path.connections.back().start_receiving(sizeof(rtrs::ResponseNote));
  accepted_ = accepted;
  has_checksums_ = (response.welcome.features & kFeatureChecksum) != 0;
  slots_ = std::move(response.slots);
  in_flight_.resize(slots_.size());
  events_.on_connected(response.welcome);
}

void RdmaClientLink::refuse(const Refusal& refusal) {
  close();
  events_.on_refused(refusal);
}

void RdmaClientLink::submit(const LinkRequest& request) {
  if (!endpoint_.is_open()) return;
  FARBLK_CHECK(request.slot < slots_.size() && !in_flight_[request.slot]);
  const ibv_mr* memory = request.data.empty() ? nullptr : registration_of(request.data);
  FARBLK_CHECK(request.data.empty() || memory != nullptr);
  in_flight_[request.slot] = true;

  const auto size = static_cast<std::uint32_t>(request.data.size());
  const bool is_read = request.direction == Direction::read;
  Path& path = endpoint_.path();
  const std::size_t trailer_size = rtrs::write_trailer(
      (*path.per_slot)[request.slot],
      {.is_read = is_read,
       .data_size = size,
       .header = request.header,
       .target = {address_of(request.data), size, memory == nullptr ? 0 : memory->rkey},
       .checksum = request.checksum},
      has_checksums_);

  const rtrs::SlotAddress& slot = slots_[request.slot];
  Send work{.immediate = rtrs::request_immediate(accepted_.geometry, request.slot,
                                                 size + request.header.size()),
            .remote_address = slot.address + (is_read ? size : 0),
            .remote_key = slot.key};
  if (!is_read && memory != nullptr) work.add(piece_of(request.data, memory->lkey));
  work.add(path.per_slot->piece(request.slot, trailer_size));
  endpoint_.send(path.connections.back(), work);
}

void RdmaClientLink::on_immediate(QueuePair& /*from*/, std::uint32_t value, ConstBytes note) {
  LinkResponse response{.slot = rtrs::response_slot(value), .status = rtrs::response_status(value)};
  if (rtrs::type_of(value) != rtrs::ImmediateType::response || response.slot >= slots_.size() ||
      !in_flight_[response.slot]) {
    throw breach("it answered a request that was not made");
  }
  if (accepted_.new_keys) {
    const auto key = rtrs::parse_note(note, rtrs::MessageType::new_key, response.slot);
    if (!key) throw breach("its response lacks the slot's next key");
    slots_[response.slot].key = *key;
  } else if (has_checksums_) {
    const auto checksum = rtrs::parse_note(note, rtrs::MessageType::checksum, response.slot);
    if (!checksum) throw breach("its response lacks a checksum");
    response.checksum = *checksum;
  }
  in_flight_[response.slot] = false;
  events_.on_response(response);
}

void RdmaClientLink::on_message(ConstBytes message) {
  const auto body = rtrs::body_of(rtrs::MessageType::control, message);
  if (!body || body->size() > kMaxControlSize || accepted_.version == 0) {
    throw breach("it sent an unknown message");
  }
  events_.on_control(*body);
}

void RdmaClientLink::on_failed(const Error& error) {
  close();
  events_.on_failed(error);
}

}  // namespace farblk::rdma
