#include "transport/rdma/frame_reader.h"

#include <poll.h>
#include <sys/socket.h>

#include "protocol/verbs_exchange.h"

namespace farblk::rdma {
namespace {

constexpr std::string_view kExchangeFailed = "the verbs:// exchange failed";

}  // namespace

void send_frame(int socket, ConstBytes frame) {
  const ssize_t sent = send(socket, frame.data(), frame.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent != std::ssize(frame)) throw Error(sent < 0 ? errno : ENOBUFS, kExchangeFailed);
}

FrameReader::FrameReader(SystemLoop& loop, Done done)
    : done_(std::move(done)),
      frame_(verbs_exchange::kFrameHeaderSize),
      watcher_(loop, [this](int) { on_readable(); }) {}

void FrameReader::start(int socket) {
  socket_ = socket;
  watcher_.watch(socket, POLLIN);
}

// Returns whether the frame is whole.
bool FrameReader::read_some() {
  const ssize_t count =
      recv(socket_, frame_.data() + received_, frame_.size() - received_, MSG_DONTWAIT);
  if (count == 0) throw Error(ECONNRESET, kExchangeFailed, "the peer closed the connection");
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (count < 0) throw Error(errno, kExchangeFailed);
  received_ += count;
  if (received_ == verbs_exchange::kFrameHeaderSize) {
    const auto size = verbs_exchange::frame_size(frame_);
    if (!size) {
      throw Error(EPROTO, kExchangeFailed, "the peer speaks another protocol",
                  "use the same scheme at both ends");
    }
    frame_.resize(*size);
  }
  return received_ == frame_.size();
}

void FrameReader::on_readable() {
  try {
    if (!read_some()) {
      watcher_.watch(socket_, POLLIN);
      return;
    }
  } catch (const Error& error) {
    done_({}, &error);
    return;
  }
  done_(frame_, nullptr);
}

}  // namespace farblk::rdma
