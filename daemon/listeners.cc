#include "daemon/listeners.h"

#include <fmt/format.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "core/net/socket.h"

namespace farblk {
namespace {

constexpr std::string_view kDefaultListener = "tcp://127.0.0.1";
constexpr std::array<std::string_view, 5> kStreamSchemes{"tcp", "tls", "verbs", "nbd", "nbds"};

struct InheritedSocket {
  Fd socket;
  std::string name;  // The unit's FileDescriptorName=.
};

std::vector<InheritedSocket> take_inherited_sockets() {
  char** names = nullptr;
  const int count = sd_listen_fds_with_names(1, &names);
  std::vector<InheritedSocket> sockets;
  for (int i = 0; i < count; ++i) {
    sockets.push_back({Fd(SD_LISTEN_FDS_START + i), names[i]});
    std::free(names[i]);
  }
  std::free(static_cast<void*>(names));
  for (const InheritedSocket& inherited : sockets) {
    if (sd_is_socket(inherited.socket.get(), AF_UNSPEC, SOCK_STREAM, 1) > 0) continue;
    throw Error(ENOTSOCK, "cannot use a socket from systemd", "it is not a listening stream socket",
                "use ListenStream= and Accept=no in the socket unit");
  }
  return sockets;
}

std::string unix_path_of(const SocketAddress& address) {
  const auto& path = reinterpret_cast<const sockaddr_un*>(address.get())->sun_path;
  return {path, strnlen(path, sizeof path)};
}

// Hosts are not compared: "0.0.0.0" in a setting must still decide about systemd's "[::]".
bool stands_for(const Uri& uri, int socket) {
  if (socket < 0 || uri.scheme == "rdma") return false;
  const SocketAddress address = SocketAddress::local_of(socket);
  if (uri.is_unix() != (address.family() == AF_UNIX)) return false;
  return uri.is_unix() ? uri.value("socket") == unix_path_of(address) : uri.port == address.port();
}

// By its name if that is a scheme, or else by its port.
Uri guess_uri(const InheritedSocket& inherited) {
  const SocketAddress address = SocketAddress::local_of(inherited.socket.get());
  if (address.family() == AF_UNIX) {
    return {.scheme = inherited.name == "nbds" ? "nbds+unix" : "nbd+unix",
            .query = {{"socket", unix_path_of(address)}}};
  }
  const auto has_this_port = [&](std::string_view scheme) {
    return Uri::parse(fmt::format("{}://host", scheme)).port == address.port();
  };
  const auto* scheme = std::ranges::find(kStreamSchemes, inherited.name);
  if (scheme == kStreamSchemes.end()) scheme = std::ranges::find_if(kStreamSchemes, has_this_port);
  return {.scheme = std::string(scheme == kStreamSchemes.end() ? "tcp" : *scheme),
          .host = address.host(),
          .port = address.port()};
}

}  // namespace

bool needs_tls(const Uri& listener) {
  return listener.scheme == "tls" || listener.scheme.starts_with("nbds");
}

Listeners::Listeners(Server& sessions, nbd::Server& nbd, const std::vector<Uri>& wanted)
    : sessions_(sessions), nbd_(nbd) {
  std::vector<InheritedSocket> inherited = take_inherited_sockets();
  for (const Uri& uri : wanted) {
    const auto match = std::ranges::find_if(
        inherited, [&](const InheritedSocket& one) { return stands_for(uri, one.socket.get()); });
    Fd socket = match == inherited.end() ? Fd() : std::move(match->socket);
    const Uri actual = socket ? bound_uri(uri, socket.get()) : uri;
    add(actual, std::move(socket));
  }
  for (InheritedSocket& rest : inherited) {
    if (!rest.socket) continue;
    // A second socket on the port of a TLS listener must not become a plaintext one.
    const auto like = std::ranges::find_if(
        wanted, [&](const Uri& uri) { return stands_for(uri, rest.socket.get()); });
    const Uri uri = like == wanted.end() ? guess_uri(rest) : bound_uri(*like, rest.socket.get());
    add(uri, std::move(rest.socket));
  }
  if (uris_.empty()) add(Uri::parse(kDefaultListener), Fd());
  // Last, since scripts take the first lines of our output for the listeners in their order.
  uris_.insert(uris_.end(), further_uris_.begin(), further_uris_.end());
}

void Listeners::add(const Uri& uri, Fd inherited) {
  if (inherited) {
    uris_.push_back(listen(uri, std::move(inherited)));
    return;
  }
  listen_on_each_address(uri, [this, is_first = true](const Uri& one) mutable {
    auto& list = std::exchange(is_first, false) ? uris_ : further_uris_;
    return Uri::parse(list.emplace_back(listen(one, Fd()))).port;
  });
}

std::string Listeners::listen(const Uri& uri, Fd inherited) {
  if (uri.is_nbd()) {
    return (inherited ? nbd_.adopt_listener(std::move(inherited), uri) : nbd_.listen(uri))
        .to_string();
  }
  for_sessions_.push_back(sessions_.listen(uri.to_string(), {.socket = inherited.release()}));
  return for_sessions_.back().uri();
}

}  // namespace farblk
