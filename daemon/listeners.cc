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
  if (socket < 0 || !scheme_of(uri).is_stream) return false;
  const SocketAddress address = SocketAddress::local_of(socket);
  if (uri.is_unix() != (address.family() == AF_UNIX)) return false;
  return uri.is_unix() ? uri.value("socket") == unix_path_of(address) : uri.port == address.port();
}

// By its name if that is a scheme, or else by its port, or else the first that fits its kind.
Uri guess_uri(const InheritedSocket& inherited) {
  const SocketAddress address = SocketAddress::local_of(inherited.socket.get());
  const bool is_unix = address.family() == AF_UNIX;
  const Scheme best = std::ranges::max(listener_schemes(), {}, [&](const Scheme& scheme) {
    return std::tuple(scheme.is_stream && scheme.name.ends_with("+unix") == is_unix,
                      scheme.name == inherited.name + (is_unix ? "+unix" : ""),
                      !is_unix && scheme.port == address.port());
  });
  if (is_unix)
    return {.scheme = std::string(best.name), .query = {{"socket", unix_path_of(address)}}};
  return {.scheme = std::string(best.name), .host = address.host(), .port = address.port()};
}

}  // namespace

Uri default_listener() {
  const Scheme& scheme = listener_schemes().front();
  return {.scheme = std::string(scheme.name), .host = "127.0.0.1", .port = scheme.port};
}

std::vector<Uri> start_listening(const Targets& targets, const std::vector<Uri>& wanted) {
  std::vector<Uri> uris;
  std::vector<Uri> further_uris;  // Of hosts with several addresses.
  const auto add = [&](const Uri& uri, Fd socket) {
    Target& target = targets.of(uri);
    if (socket) return uris.push_back(target.listen(uri, std::move(socket)));
    listen_on_each_address(uri, [&, is_first = true](const Uri& one) mutable {
      auto& list = std::exchange(is_first, false) ? uris : further_uris;
      return list.emplace_back(target.listen(one, Fd())).port;
    });
  };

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
  if (uris.empty()) add(default_listener(), Fd());
  // Last, since scripts take the first lines of our output for the listeners in their order.
  uris.insert(uris.end(), further_uris.begin(), further_uris.end());
  return uris;
}

}  // namespace farblk
