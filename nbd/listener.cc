#include "nbd/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>

#include "core/net/socket.h"

namespace farblk::nbd {
namespace {

Fd listen_for_nbd(const Uri& uri) {
  if (!uri.is_nbd()) {
    throw Error(EINVAL, "cannot serve NBD on " + uri.to_string(), "that is not an NBD address",
                "use nbd://HOST[:PORT] or nbd+unix:///?socket=PATH");
  }
  if (uri.is_unix()) {
    uri.allow_only({"socket"});
  } else {
    uri.allow_only({});
  }
  return listen_on(uri, SOMAXCONN);
}

Uri uri_of_adopted(const Uri& like, int socket) {
  const SocketAddress address = SocketAddress::local_of(socket);
  Uri uri{.scheme = like.scheme.starts_with("nbds") ? "nbds" : "nbd"};
  if (address.family() != AF_UNIX) return bound_uri(uri, socket);
  const auto& path = reinterpret_cast<const sockaddr_un*>(address.get())->sun_path;
  uri.scheme += "+unix";
  uri.query["socket"].assign(path, strnlen(path, sizeof path));
  return uri;
}

// NBD has no heartbeat, so a client whose machine vanished would keep its place, and its claim on
// the disk, for ever. Accepted sockets inherit this.
void probe_silent_peers(int listener) {
  constexpr int kOn = 1, kIdleSeconds = 300, kIntervalSeconds = 30, kProbes = 10;
  setsockopt(listener, SOL_SOCKET, SO_KEEPALIVE, &kOn, sizeof(int));
  setsockopt(listener, IPPROTO_TCP, TCP_KEEPIDLE, &kIdleSeconds, sizeof(int));
  setsockopt(listener, IPPROTO_TCP, TCP_KEEPINTVL, &kIntervalSeconds, sizeof(int));
  setsockopt(listener, IPPROTO_TCP, TCP_KEEPCNT, &kProbes, sizeof(int));
}

ino_t inode_of(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Listener::Listener(SystemLoop& loop, const Uri& uri, Fd socket, std::function<void(Fd)> accepted)
    : owns_file_(!socket && uri.is_unix()),
      uri_(socket ? uri_of_adopted(uri, socket.get()) : uri),
      acceptor_(std::in_place, loop, socket ? std::move(socket) : listen_for_nbd(uri),
                std::move(accepted)) {
  uri_ = bound_uri(uri_, acceptor_->socket());
  if (!uri_.is_unix()) probe_silent_peers(acceptor_->socket());
  if (owns_file_) file_inode_ = inode_of(uri_.value("socket"));
}

Listener::~Listener() {
  if (!owns_file_) return;
  const std::string path = uri_.value("socket");
  if (inode_of(path) == file_inode_) unlink(path.c_str());
}

}  // namespace farblk::nbd
