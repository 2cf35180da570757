// The public face of ClientSession.
#include "farblk/client.h"

#include "transport/client_session.h"
#include "transport/path_info.h"

namespace farblk {

struct BufferState {
  BufferState(std::size_t size, const std::shared_ptr<ClientSession>& owner)
      : region(std::make_shared<Region>(size)), session(owner) {
    owner->add_memory(region);
  }
  BufferState(const BufferState&) = delete;
  BufferState& operator=(const BufferState&) = delete;
  ~BufferState() {
    if (const auto owner = session.lock()) owner->retire_memory(std::move(region));
  }

  std::shared_ptr<const Region> region;
  std::weak_ptr<ClientSession> session;
};

Bytes Buffer::bytes() const { return state_ ? state_->region->bytes() : Bytes(); }

BufferDescriptor Buffer::descriptor() const {
  const auto session = state_ ? state_->session.lock() : nullptr;
  return {.address = reinterpret_cast<std::uintptr_t>(bytes().data()),
          .length = static_cast<std::uint32_t>(bytes().size()),
          .key = session ? session->key_of(bytes()) : 0};
}

Client::Client(Loop& loop, ClientOptions options, ClientEvents events)
    : session_(std::make_shared<ClientSession>(EventLoop::of(loop), std::move(options),
                                               std::move(events))) {}

Client::~Client() {
  session_->silence();
  session_->close();
  EventLoop& loop = session_->loop();
  loop.dispose(std::move(session_));
}

const std::string& Client::session_name() const { return session_->name(); }
bool Client::is_connected() const { return session_->is_connected(); }
Limits Client::limits() const { return session_->server().limits; }
const Peer& Client::peer() const { return session_->peer(); }
ConstBytes Client::private_data() const { return bytes_of(session_->server().private_data); }

Buffer Client::allocate(std::size_t size) {
  if (size == 0 || size > UINT32_MAX) {
    throw Error(EINVAL, "cannot allocate a buffer", "its size must be above 0 and below 4 GiB");
  }
  return Buffer(std::make_shared<BufferState>(size, session_));
}

std::optional<Slot> Client::take_slot() { return session_->take_slot(); }
void Client::release_slot(Slot slot) { session_->release_slot(slot); }

int Client::read(Slot slot, ConstBytes header, Bytes data, Completion done) {
  return session_->submit(slot, Direction::read, header, data, std::move(done));
}

int Client::read(Slot slot, ConstBytes header, Bytes room, Consumer consume, Completion done) {
  return session_->submit(slot, Direction::read, header, room, std::move(done), std::move(consume));
}

int Client::write(Slot slot, ConstBytes header, ConstBytes data, Completion done) {
  // Links only read a write's data.
  const Bytes lent(const_cast<std::byte*>(data.data()), data.size());
  return session_->submit(slot, Direction::write, header, lent, std::move(done));
}

void Client::expire(Slot slot) { session_->expire(slot); }

int Client::send(std::span<const ConstBytes> parts) { return session_->send(parts); }

std::vector<PathInfo> Client::paths() const { return session_->path_infos(); }
void Client::set_tls(TlsOptions tls) { session_->set_tls(std::move(tls)); }
std::uint32_t Client::add_path(const std::string& uri) { return session_->add_path(uri); }
void Client::remove_path(std::uint32_t id) { session_->remove_path(id); }
void Client::disconnect_path(std::uint32_t id) {
  session_->path(id).stop("disconnected on request");
}

void Client::reconnect_path(std::uint32_t id) {
  disconnect_path(id);
  session_->path(id).start();
}

bool Client::try_another_server() { return session_->try_another_server(); }
void Client::reset_stats(std::uint32_t id) { reset(session_->path(id).stats()); }
Policy Client::policy() const { return session_->chooser().policy; }
void Client::set_policy(Policy policy) { session_->chooser().policy = policy; }
int Client::max_reconnect_attempts() const { return session_->max_reconnect_attempts(); }
void Client::set_max_reconnect_attempts(int attempts) {
  session_->set_max_reconnect_attempts(attempts);
}
void Client::close() { session_->close(); }

}  // namespace farblk
