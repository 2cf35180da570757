// The public faces of ServerCore and ServerSession.
#include "farblk/server.h"

#include "core/net/socket.h"
#include "transport/path_info.h"
#include "transport/server_core.h"

namespace farblk {

const std::string& Session::name() const { return session_->name(); }
Uuid Session::id() const { return session_->id(); }
const Peer& Session::peer() const { return session_->peer(); }
Limits Session::limits() const { return session_->options().limits; }
Loop& Session::loop() const { return session_->loop(); }
bool Session::is_open() const { return session_->is_open(); }
ConstBytes Session::private_data() const { return bytes_of(session_->private_data()); }

void Session::set_reply_private_data(ConstBytes data) {
  if (data.size() > kMaxPrivateDataSize) {
    throw Error(EMSGSIZE, "cannot set the reply's private data", "it is over 512 bytes");
  }
  session_->reply_private_data = text_of(data);
}

void Session::set_state(std::shared_ptr<void> state) { session_->state = std::move(state); }
void* Session::raw_state() const { return session_->state.get(); }
int Session::send(std::span<const ConstBytes> parts) { return session_->send(parts); }

void Session::on_path_closed(std::function<void()> handler) {
  if (is_open()) session_->path_closed_handler = std::move(handler);
}

std::vector<PathInfo> Session::paths() const { return session_->path_infos(); }

void Session::disconnect_path(std::uint32_t id) {
  if (ServerPath* path = session_->find_path(id)) path->close();
}

void Session::reset_stats(std::uint32_t id) {
  if (ServerPath* path = session_->find_path(id)) reset(path->stats());
}

void Session::close() { session_->close(); }

class ListenerCore {
 public:
  std::unique_ptr<LinkListener> link;
  int backlog = 0;
};

Listener::Listener(std::unique_ptr<ListenerCore> core) : core_(std::move(core)) {}
Listener::Listener(Listener&&) noexcept = default;
Listener& Listener::operator=(Listener&&) noexcept = default;
Listener::~Listener() = default;
std::string Listener::uri() const { return core_ ? core_->link->uri().to_string() : ""; }
int Listener::backlog() const { return core_ ? core_->backlog : 0; }

Server::Server(Loop& loop, ServerOptions options)
    : core_(std::make_shared<ServerCore>(EventLoop::of(loop), std::move(options))) {}

Server::~Server() { core_->abort(); }

void Server::register_service(const std::string& name, Service& service) {
  core_->register_service(name, service);
}

void Server::unregister_service(const std::string& name, std::function<void()> done) {
  core_->unregister_service(name, std::move(done));
}

void Server::reload_tls(const TlsOptions& tls) { core_->reload_tls(tls); }

Listener Server::listen(const std::string& uri, ListenOptions options) {
  const int backlog = clamp_backlog(options.backlog);
  return Listener(std::make_unique<ListenerCore>(core_->listen(uri, std::move(options)), backlog));
}

}  // namespace farblk
