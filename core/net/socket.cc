#include "core/net/socket.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <grp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <set>
#include <thread>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

// A killed process keeps its sockets until its last thread has left the kernel.
constexpr int kBindAttempts = 100;
constexpr std::chrono::milliseconds kBindPause{10};

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList look_up(const std::string& host, std::uint16_t port, int flags, int& status) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list);
  return {list, freeaddrinfo};
}

void set_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

void remove_if_abandoned(const SocketAddress& address) {
  const std::string path = address.unix_path();
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || !S_ISSOCK(status.st_mode)) return;
  const Fd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (connect(probe.get(), address.get(), address.size()) != 0 && errno == ECONNREFUSED) {
    unlink(path.c_str());
  }
}

// On failure, errno says why.
Fd try_to_bind(const SocketAddress& address) {
  Fd listener(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!listener) return {};
  set_option(listener.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_option(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  for (int attempt = 1;; ++attempt) {
    if (address.family() == AF_UNIX) remove_if_abandoned(address);
    if (bind(listener.get(), address.get(), address.size()) == 0) return listener;
    if (errno != EADDRINUSE || attempt == kBindAttempts) return {};
    std::this_thread::sleep_for(kBindPause);
  }
}

gid_t find_group(const std::string& name) {
  std::vector<char> text(1 << 20);  // It has to hold the names of all members.
  group entry{};
  group* found = nullptr;
  getgrnam_r(name.c_str(), &entry, text.data(), text.size(), &found);
  if (found != nullptr) return found->gr_gid;
  if (const auto number = parse_number(name); number && *number < gid_t(-1)) return *number;
  throw Error(ENOENT, fmt::format("cannot use the group '{}'", printable(name)),
              "there is no such group", "'getent group' lists them");
}

// Through a descriptor, since the folder's owner could swap the socket for a link to any file.
// On failure, errno says why.
bool set_access(const std::string& path, gid_t group, mode_t mode) {
  const Fd file(open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) return false;
  errno = ENOTSOCK;
  return S_ISSOCK(status.st_mode) && fchownat(file.get(), "", -1, group, AT_EMPTY_PATH) == 0 &&
         chmod(file.path().c_str(), mode) == 0;
}

std::string_view listen_fix(int code) {
  switch (code) {
    case EADDRINUSE:
      return "stop the program that has it, or choose another address";
    case EADDRNOTAVAIL:
      return "use an address of this machine ('ip address' lists them)";
    case EACCES:
      return "choose a port above 1023, or a folder that you may write to";
    case ENOENT:
      return "create the socket's folder";
    default:
      return {};
  }
}

}  // namespace

SocketAddress::SocketAddress(const sockaddr* address, socklen_t size)
    : size_(std::min<socklen_t>(size, sizeof storage_)) {
  std::memcpy(&storage_, address, size_);
}

SocketAddress SocketAddress::local_of(int socket) {
  SocketAddress address;
  address.size_ = sizeof address.storage_;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address.storage_), &address.size_);
  return address;
}

SocketAddress SocketAddress::peer_of(int socket) {
  SocketAddress address;
  address.size_ = sizeof address.storage_;
  getpeername(socket, reinterpret_cast<sockaddr*>(&address.storage_), &address.size_);
  return address;
}

SocketAddress SocketAddress::of_unix_path(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    throw Error(ENAMETOOLONG, "cannot use the socket " + printable(path),
                fmt::format("its path is over {} bytes", sizeof address.sun_path - 1),
                "choose a shorter one");
  }
  path.copy(address.sun_path, path.size());
  return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

std::string SocketAddress::host() const {
  if (family() == AF_UNIX) return "local";
  std::array<char, NI_MAXHOST> name{};
  if (getnameinfo(get(), size_, name.data(), name.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return "unknown";
  }
  constexpr std::string_view kMappedPrefix = "::ffff:";
  const std::string text = name.data();
  const bool is_mapped = text.starts_with(kMappedPrefix) && text.find('.') != std::string::npos;
  return is_mapped ? text.substr(kMappedPrefix.size()) : text;
}

std::uint16_t SocketAddress::port() const {
  if (family() == AF_INET) return ntohs(reinterpret_cast<const sockaddr_in*>(get())->sin_port);
  if (family() == AF_INET6) return ntohs(reinterpret_cast<const sockaddr_in6*>(get())->sin6_port);
  return 0;
}

std::string SocketAddress::unix_path() const {
  const auto& path = reinterpret_cast<const sockaddr_un*>(get())->sun_path;
  return family() == AF_UNIX ? std::string(path, strnlen(path, sizeof path)) : "";
}

bool SocketAddress::covers(const SocketAddress& other) const {
  return unix_path() == other.unix_path() && port() == other.port() &&
         (is_wildcard() || host() == other.host());
}

bool SocketAddress::is_local() const {
  const std::string name = host();
  return name == "local" || name == "::1" || name.starts_with("127.");
}

std::vector<SocketAddress> resolve(const std::string& host, std::uint16_t port) {
  int status = 0;
  const AddressList list = look_up(host, port, 0, status);
  if (status != 0) {
    throw Error(EHOSTUNREACH, fmt::format("cannot resolve '{}'", printable(host)),
                gai_strerror(status), "check the name, or use an address");
  }
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    addresses.emplace_back(entry->ai_addr, entry->ai_addrlen);
  }
  return addresses;
}

bool is_numeric_host(const std::string& host) {
  int status = 0;
  return look_up(host, 0, AI_NUMERICHOST, status) != nullptr;
}

int clamp_backlog(int backlog) {
  const auto text = read_file("/proc/sys/net/core/somaxconn");
  const auto most = static_cast<int>(parse_number(trim(text.value_or(""))).value_or(SOMAXCONN));
  return std::min(backlog, most);
}

Fd bind_to_path(const std::string& path, const SocketAccess& access) {
  const gid_t group = access.group.empty() ? gid_t(-1) : find_group(access.group);
  Fd socket = try_to_bind(SocketAddress::of_unix_path(path));
  if (const int code = errno; !socket) {
    throw Error(code, "cannot listen on " + printable(path), {}, listen_fix(code));
  }
  if (access.is_default() || set_access(path, group, access.mode.value_or(0660))) return socket;
  const int code = errno;
  unlink(path.c_str());
  throw Error(code, "cannot set the group and mode of " + printable(path), {},
              "choose a group that you belong to, or run it as root");
}

Fd listen_on(const Uri& uri, int backlog, const SocketAccess& access) {
  const auto start = [&](const Fd& socket) {
    return socket && listen(socket.get(), clamp_backlog(backlog)) == 0;
  };
  const std::string action = "cannot listen on " + uri.to_string();
  if (uri.is_unix()) {
    Fd listener = bind_to_path(uri.value("socket"), access);
    if (!start(listener)) throw Error(errno, action);
    return listener;
  }
  auto addresses = resolve(uri.host, uri.port);
  // "Every address" on a host without IPv6.
  if (uri.host == "::") addresses.push_back(resolve("0.0.0.0", uri.port).front());
  int code = 0;
  for (const SocketAddress& address : addresses) {
    if (Fd listener = try_to_bind(address); start(listener)) return listener;
    code = errno;
    if (code != EAFNOSUPPORT && code != EADDRNOTAVAIL) break;
  }
  throw Error(code, action, {}, listen_fix(code));
}

void listen_on_each_address(const Uri& uri,
                            const std::function<std::uint16_t(const Uri&)>& listen) {
  if (uri.is_unix() || is_numeric_host(uri.host)) {
    listen(uri);
    return;
  }
  Uri numeric = uri;
  std::set<std::string> hosts;  // A hosts file may name one address twice.
  std::vector<Error> missing;
  for (const SocketAddress& address : resolve(uri.host, uri.port)) {
    numeric.host = address.host();
    try {
      if (hosts.insert(numeric.host).second) numeric.port = listen(numeric);
    } catch (const Error& error) {
      const int code = error.code();
      if (code != EAFNOSUPPORT && code != EADDRNOTAVAIL && code != ENODEV) throw;
      missing.push_back(error);
    }
  }
  if (missing.size() == hosts.size()) throw Error(missing.front());
  for (const Error& error : missing) {
    log::warning("leaving out one address of {}: {}", uri.host, error.what());
  }
}

Uri bound_uri(Uri uri, int socket) {
  if (uri.is_unix()) return uri;
  const SocketAddress address = SocketAddress::local_of(socket);
  uri.host = address.host();
  uri.port = address.port();
  return uri;
}

void probe_silent_peers(int listener) {
  constexpr int kOn = 1, kIdleSeconds = 300, kIntervalSeconds = 30, kProbes = 10;
  setsockopt(listener, SOL_SOCKET, SO_KEEPALIVE, &kOn, sizeof(int));
  setsockopt(listener, IPPROTO_TCP, TCP_KEEPIDLE, &kIdleSeconds, sizeof(int));
  setsockopt(listener, IPPROTO_TCP, TCP_KEEPINTVL, &kIntervalSeconds, sizeof(int));
  setsockopt(listener, IPPROTO_TCP, TCP_KEEPCNT, &kProbes, sizeof(int));
}

void disable_nagle(int socket) { set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

std::size_t unread_bytes(int socket) {
  int count = 0;
  return ioctl(socket, FIONREAD, &count) == 0 ? count : 0;
}

// Linux grows the buffer to hold the low-water mark, and keeps it so. SO_RCVBUF would have a far
// lower cap, and would stop the buffer from growing further on a long link.
void widen_receive_window(int socket) {
  for (const int mark : {8 << 20, 1}) set_option(socket, SOL_SOCKET, SO_RCVLOWAT, mark);
}

// Only an adapter's queues have such an id.
bool comes_through_adapter(int socket) {
  unsigned queue = 0;
  socklen_t size = sizeof queue;
  return getsockopt(socket, SOL_SOCKET, SO_INCOMING_NAPI_ID, &queue, &size) == 0 && queue != 0;
}

void drop_unsent_at_close(int socket) {
  constexpr linger kAtOnce{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket, SOL_SOCKET, SO_LINGER, &kAtOnce, sizeof kAtOnce);
}

std::uint64_t acknowledged_bytes(int socket) {
  // glibc's tcp_info ends before these, and <linux/tcp.h> clashes with glibc's header.
  struct {
    std::array<std::byte, 120> earlier_fields;
    std::uint64_t bytes_acked;
  } info{};
  socklen_t size = sizeof info;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.bytes_acked;
}

}  // namespace farblk
