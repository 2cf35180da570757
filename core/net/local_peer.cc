#include "core/net/local_peer.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cstring>

#include "core/net/socket.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

struct DiagQuestion {
  nlmsghdr header;
  inet_diag_req_v2 request;
};

struct DiagAnswer {
  nlmsghdr header;
  inet_diag_msg socket;
};

DiagQuestion diag_question(int family, std::uint16_t flags) {
  return {.header = {.nlmsg_len = sizeof(DiagQuestion),
                     .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                     .nlmsg_flags = flags},
          .request = {.sdiag_family = static_cast<std::uint8_t>(family),
                      .sdiag_protocol = IPPROTO_TCP,
                      .idiag_states = 1U << TCP_ESTABLISHED,
                      .id = {.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
}

// The kernel has queued its answer by the time that this returns. It is connected to, so that no
// process can answer in its place.
Fd ask_kernel(const DiagQuestion& question) {
  Fd diag(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));
  const sockaddr_nl kernel{.nl_family = AF_NETLINK};
  if (!diag ||
      connect(diag.get(), reinterpret_cast<const sockaddr*>(&kernel), sizeof kernel) != 0 ||
      send(diag.get(), &question, sizeof question, 0) < 0) {
    return {};
  }
  return diag;
}

// Returns the interface, if the address needs one.
std::uint32_t copy_host(const SocketAddress& address, void* to) {
  if (address.family() == AF_INET) {
    std::memcpy(to, &reinterpret_cast<const sockaddr_in*>(address.get())->sin_addr,
                sizeof(in_addr));
    return 0;
  }
  const auto* six = reinterpret_cast<const sockaddr_in6*>(address.get());
  std::memcpy(to, &six->sin6_addr, sizeof(in6_addr));
  return six->sin6_scope_id;
}

// The kernel also answers with a listener that merely has the peer's port, and with the remains of
// a closed socket, which it says are root's.
bool is_held_connection(const inet_diag_msg& found) {
  const int state = found.idiag_state;
  return found.idiag_inode != 0 &&
         (state == TCP_ESTABLISHED || state == TCP_FIN_WAIT1 || state == TCP_FIN_WAIT2);
}

// A user namespace shows all the users that it lacks as one.
bool stands_for_unmapped_users(std::uint32_t user) {
  static const std::optional<std::uint64_t> overflow =
      read_attribute("/proc/self/uid_map").ends_with(" 4294967295")
          ? std::nullopt
          : parse_number(read_attribute("/proc/sys/kernel/overflowuid"));
  return overflow == user;
}

}  // namespace

std::uint32_t user_of_peer(int socket) {
  const SocketAddress ours = SocketAddress::local_of(socket);
  const SocketAddress theirs = SocketAddress::peer_of(socket);
  if (theirs.family() != AF_INET && theirs.family() != AF_INET6) return Peer::kUnknownUser;
  DiagQuestion question = diag_question(theirs.family(), NLM_F_REQUEST);
  inet_diag_sockid& id = question.request.id;
  id.idiag_sport = htons(theirs.port());
  id.idiag_dport = htons(ours.port());
  id.idiag_if = copy_host(theirs, id.idiag_src);
  copy_host(ours, id.idiag_dst);

  const Fd diag = ask_kernel(question);
  DiagAnswer answer{};
  const bool is_found = diag && recv(diag.get(), &answer, sizeof answer, 0) == sizeof answer &&
                        answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                        is_held_connection(answer.socket);
  // Once ours has been reset, another connection may have the same addresses and ports.
  if (!is_found || SocketAddress::peer_of(socket).family() != theirs.family() ||
      stands_for_unmapped_users(answer.socket.idiag_uid)) {
    return Peer::kUnknownUser;
  }
  return answer.socket.idiag_uid;
}

bool is_root_or_own_user(std::uint32_t user) { return user == 0 || user == geteuid(); }

bool is_within_machine(const std::string& local_address, const std::string& peer_address) {
  return peer_address == "::1" || peer_address.starts_with("127.") ||
         (peer_address == local_address && peer_address != "unknown");
}

std::vector<std::uint32_t> users_connected_to(std::uint16_t port) {
  std::vector<std::uint32_t> users;
  std::vector<std::byte> room(64 << 10);
  for (const int family : {AF_INET, AF_INET6}) {
    DiagQuestion question = diag_question(family, NLM_F_REQUEST | NLM_F_DUMP);
    question.request.id.idiag_dport = htons(port);
    const Fd diag = ask_kernel(question);
    for (ssize_t size = 0; diag && (size = recv(diag.get(), room.data(), room.size(), 0)) > 0;) {
      DiagAnswer answer{};
      for (std::size_t at = 0; at + sizeof answer <= static_cast<std::size_t>(size);
           at += NLMSG_ALIGN(answer.header.nlmsg_len)) {
        std::memcpy(&answer, &room[at], sizeof answer);
        if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) break;
        const inet_diag_sockid& id = answer.socket.id;
        const bool is_to_itself = std::memcmp(id.idiag_src, id.idiag_dst, sizeof id.idiag_src) == 0;
        if (is_to_itself) users.push_back(answer.socket.idiag_uid);
      }
    }
  }
  return users;
}

Peer peer_of(int socket) {
  const SocketAddress address = SocketAddress::peer_of(socket);
  Peer peer{.address = address.host(), .user = user_of_peer(socket)};
  peer.is_on_this_machine =
      peer.user != Peer::kUnknownUser ||
      (address.family() != AF_UNIX &&
       is_within_machine(SocketAddress::local_of(socket).host(), peer.address));
  return peer;
}

}  // namespace farblk
