#include "sysfs-like-config/control_client.h"

#include <sys/time.h>

#include <algorithm>
#include <array>

#include "core/log.h"
#include "core/net/socket.h"
#include "sysfs-like-config/control_protocol.h"

namespace farblk {
namespace {

Fd connect_to_control(const std::string& socket_path, bool wait_for_reply) {
  const SocketAddress address = SocketAddress::of_unix_path(socket_path);
  Fd connection(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const timeval patience{.tv_sec = 10};
  setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  if (!wait_for_reply) {
    setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  }
  if (connect(connection.get(), address.get(), address.size()) == 0) return connection;
  const int code = errno;
  const std::string action = "cannot reach the control socket " + socket_path;
  if (code == ENOENT || code == ECONNREFUSED) {
    throw Error(ECONNREFUSED, action, "no program is listening there",
                "start it, or name its socket with --control");
  }
  throw Error(code, action, {}, code == EACCES ? "run this as its owner or as root" : "");
}

ControlReply ask(const Fd& connection, const std::string& socket_path,
                 const ControlRequest& request) {
  const std::string question = encode_control_request(request);
  // A failure shows in the reply, which may say why we were turned away.
  send(connection.get(), question.data(), question.size(), MSG_NOSIGNAL);
  std::string bytes;
  std::array<char, 16 << 10> block{};
  ssize_t count = 0;
  while ((count = TEMP_FAILURE_RETRY(recv(connection.get(), block.data(), block.size(), 0))) > 0) {
    bytes.append(block.data(), count);
  }
  const bool timed_out = count < 0 && errno == EAGAIN;
  auto reply = parse_control_reply(bytes);
  if (!reply || (reply->error == 0 && !request.is_write && reply->entries.empty())) {
    throw Error(timed_out ? ETIMEDOUT : EPROTO, "no answer from " + socket_path,
                timed_out ? "the program is not responding"
                          : "the program ended, or this is not a control socket");
  }
  for (const tree::Entry& entry : reply->entries) {
    if (request.is_write && entry.path == kControlWarning) log::relay_warning(entry.text);
  }
  if (reply->error != 0) throw RelayedError(reply->error, reply->message);
  return std::move(*reply);
}

}  // namespace

std::vector<tree::Entry> read_tree(const std::string& socket_path, std::string_view path,
                                   int depth) {
  const Fd connection = connect_to_control(socket_path, false);
  return ask(connection, socket_path, {.path = std::string(path), .depth = depth}).entries;
}

Fd write_attribute(const std::string& socket_path, std::string_view path, std::string_view text) {
  Fd connection = connect_to_control(socket_path, true);
  ask(connection, socket_path,
      {.is_write = true, .path = std::string(path), .text = std::string(text)});
  return connection;
}

std::string ask_attribute(const std::string& socket_path, std::string_view path,
                          std::string_view text) {
  ControlReply reply =
      ask(connect_to_control(socket_path, true), socket_path,
          {.is_write = true, .path = std::string(path), .text = std::string(text)});
  const auto answer = std::ranges::find(reply.entries, kControlAnswer, &tree::Entry::path);
  return answer == reply.entries.end() ? "" : std::move(answer->text);
}

}  // namespace farblk
