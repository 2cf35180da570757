#include "transport/rdma/client_link.h"

#include <algorithm>

#include "transport/rdma/background.h"

namespace farblk::rdma {
namespace {

// Block I/O comes in whole sectors, so any smaller read is for the reply to a question.
constexpr std::uint32_t kSmallestBlockRead = 512;

class AdapterStop final : public PendingStop {
 public:
  AdapterStop(EventLoop& loop, std::shared_future<void> moment,
              const std::function<void()>& stopped)
      : moment_(std::move(moment)), waiter_(loop, 1) {
    waiter_.offload([moment = moment_] { moment.wait(); }, [stopped](const Error*) { stopped(); });
  }
  ~AdapterStop() override { moment_.wait(); }

 private:
  std::shared_future<void> moment_;
  Offloader waiter_;
};

}  // namespace

RdmaClientLink::RdmaClientLink(SystemLoop& loop, ClientLinkEvents& events)
    : loop_(loop),
      events_(events),
      endpoint_(loop, Path::create(), {}, *this),
      stopped_(endpoint_.path().stopped.get_future()) {}

std::unique_ptr<PendingStop> RdmaClientLink::pending_stop(const std::function<void()>& stopped) {
  return std::make_unique<AdapterStop>(loop_, stopped_, stopped);
}

// On a connected path this waits for the adapter, since the caller may use the memory at once.
void RdmaClientLink::add_memory(const std::shared_ptr<const Region>& memory) {
  if (!endpoint_.is_open()) return;
  buffers_.push_back(memory);
  if (!is_connected_) return;
  try {
    endpoint_.path().expose(memory);
  } catch (const Error& error) {
    close();
    endpoint_.fail_later(error);
  }
}

void RdmaClientLink::remove_memory(Bytes memory) {
  std::erase_if(buffers_,
                [&](const auto& region) { return region->bytes().data() == memory.data(); });
  if (is_connected_ && endpoint_.is_open()) deregister_removed_buffers();
}

void RdmaClientLink::deregister_removed_buffers() {
  struct Removed {
    std::shared_ptr<const void> path;  // Whose domain must outlive the registration.
    std::unique_ptr<ExposedRegion> exposed;
  };
  auto& all = endpoint_.path().exposed;
  for (std::unique_ptr<ExposedRegion>& exposed : all) {
    if (std::ranges::count(buffers_, exposed->region) != 0) continue;
    auto* removed = new Removed{endpoint_.path().keep_allocated(), std::move(exposed)};
    in_background(Chore::free, [removed] { delete removed; });
  }
  std::erase(all, nullptr);
}

std::uint32_t RdmaClientLink::key_of(Bytes memory) const {
  const ibv_mr* registration = endpoint_.is_open() ? registration_of(memory) : nullptr;
  return registration == nullptr ? 0 : registration->rkey;
}

// Again and again, because buffers may come and go meanwhile.
void RdmaClientLink::register_buffers(const std::function<void()>& next) {
  deregister_removed_buffers();
  auto missing = buffers_;
  std::erase_if(missing, [&](const auto& region) { return registration_of(region->bytes()); });
  if (missing.empty()) return next();
  endpoint_.build(
      [missing](Path& path) {
        for (const auto& region : missing) path.expose(region);
      },
      [this, next] { register_buffers(next); });
}

const ibv_mr* RdmaClientLink::registration_of(ConstBytes memory) const {
  for (const auto& exposed : endpoint_.path().exposed) {
    if (contains(exposed->region->bytes(), memory)) return exposed->registration.get();
  }
  return nullptr;
}

void RdmaClientLink::adopt_slots(const rtrs::Acceptance& accepted,
                                 const rtrs::InfoResponse& response) {
  accepted_ = accepted;
  has_checksums_ = (response.welcome.features & kFeatureChecksum) != 0;
  slots_ = response.slots;
  in_flight_.resize(slots_.size());
}

void RdmaClientLink::report_connected(const Welcome& welcome) {
  is_connected_ = true;
  // A kernel forgets the session with its last path, which a short loss of the link is not worth.
  if (accepted_.version == 0) endpoint_.path().alarm->ignores_port = true;
  events_.on_connected(welcome);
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

  // A kernel server before about 5.11 leaves the cache flags in its reply to an open as it finds
  // them in the slot. With all bits set beforehand, its disk is taken to have a cache.
  const bool presets_reply = is_read && accepted_.version == 0 && size < kSmallestBlockRead;
  if (presets_reply) std::ranges::fill(request.data, std::byte{0xFF});
  const bool carries_data = !is_read || presets_reply;

  const rtrs::SlotAddress& slot = slots_[request.slot];
  Send work{.immediate = rtrs::request_immediate(accepted_.geometry, request.slot,
                                                 size + request.header.size()),
            .remote_address = slot.address + (carries_data ? 0 : size),
            .remote_key = slot.key};
  if (carries_data && memory != nullptr) work.add(piece_of(request.data, memory->lkey));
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
  on_response(response);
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
