// Addresses, and the making of stream sockets. All sockets here are non-blocking.
#pragma once

#include <sys/socket.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/fd.h"
#include "core/net/uri.h"

namespace farblk {

class SocketAddress {
 public:
  SocketAddress() = default;
  SocketAddress(const sockaddr* address, socklen_t size);
  static SocketAddress local_of(int socket);
  static SocketAddress peer_of(int socket);
  static SocketAddress of_unix_path(const std::string& path);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const { return size_; }
  int family() const { return storage_.ss_family; }
  // Numeric; IPv4 seen through an IPv6 socket reads as IPv4. "local" for a Unix socket.
  std::string host() const;
  std::uint16_t port() const;
  std::string unix_path() const;  // Empty for any other kind.
  bool is_local() const;          // Loopback or Unix.
  bool is_wildcard() const { return host() == "0.0.0.0" || host() == "::"; }
  // Whether a socket that listens here gets the connections to `other`.
  bool covers(const SocketAddress& other) const;

 private:
  sockaddr_storage storage_{};
  socklen_t size_ = 0;
};

// Blocks while it looks up a name; a loop uses Resolver. Never empty.
std::vector<SocketAddress> resolve(const std::string& host, std::uint16_t port);
bool is_numeric_host(const std::string& host);

// Who may connect to a Unix socket. Without either, the process's group and umask decide.
struct SocketAccess {
  std::string group;           // A name or a number.
  std::optional<mode_t> mode;  // With a group, the default is 0660.

  bool is_default() const { return group.empty() && !mode; }
};

int clamp_backlog(int backlog);
// A TCP or Unix listener. Takes over the port or socket file of a process that was just killed,
// and leaves a live one alone.
Fd listen_on(const Uri& uri, int backlog, const SocketAccess& access = {});
// The same for a Unix socket that is to refuse connections until listen() is called.
Fd bind_to_path(const std::string& path, const SocketAccess& access);
// Calls `listen`, which returns the port that it got, with `uri` for each address of its host, all
// on one port. An address that this machine lacks is a warning, unless it lacks them all.
void listen_on_each_address(const Uri& uri, const std::function<std::uint16_t(const Uri&)>& listen);
// `uri` with the port that the socket has.
Uri bound_uri(Uri uri, int socket);
void disable_nagle(int socket);
// For a protocol without a heartbeat, in which a client whose machine has vanished would keep its
// place, and its claim on a disk, for ever. Accepted sockets inherit it.
void probe_silent_peers(int listener);
// On a short link, Linux keeps the window so small that a sender of large requests waits for it.
void widen_receive_window(int socket);
// Whether its packets have come through a network adapter, and not from a process, container or
// virtual machine of this kernel. In doubt, they have not.
bool comes_through_adapter(int socket);
void drop_unsent_at_close(int socket);
std::size_t unread_bytes(int socket);
// How much of what was sent on a TCP socket the peer's kernel has confirmed.
std::uint64_t acknowledged_bytes(int socket);

}  // namespace farblk
