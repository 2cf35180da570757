// What the two ends of a TCP link share: the frame loop, heartbeats and control messages.
#pragma once

#include "core/net/socket.h"
#include "core/net/stream.h"
#include "protocol/tcp_frame.h"
#include "transport/link.h"

namespace farblk {

inline void write_frame(Stream& stream, FrameHeader header, ConstBytes body = {}) {
  header.body_size = static_cast<std::uint16_t>(body.size());
  stream.write(wire_bytes(header));
  stream.write(body);
}

// The first thing that either end sends.
inline void write_greeting(Stream& stream, FrameType type, ConstBytes body) {
  stream.write(bytes_of(kStreamMagic));
  write_frame(stream, {.type = type}, body);
}

// Consumes the greeting if it is complete. The frame's body lasts until the end of the turn.
inline ParseResult read_greeting(Stream& stream, Frame& frame) {
  ParseResult result = parse_stream_magic(stream.input());
  if (result != ParseResult::complete) return result;
  result = parse_frame(stream.input().subspan(kStreamMagic.size()), frame);
  if (result == ParseResult::complete) stream.consume(kStreamMagic.size() + frame.size());
  return result;
}

inline LinkInfo describe_socket(int socket) {
  return {.local_address = SocketAddress::local_of(socket).host(),
          .peer_address = SocketAddress::peer_of(socket).host()};
}

// `Interface` is ClientLink or ServerLink.
template <class Interface>
class TcpLink : public Interface, protected Stream::Handler {
 public:
  const LinkInfo& info() const override { return info_; }

  void send_heartbeat() override { send_signal(FrameType::heartbeat); }

  bool send_control(ConstBytes message) override {
    constexpr std::size_t kMaxBacklog = 256 << 10;
    if (!is_open()) return false;
    if (stream_->sent_bytes() >= control_mark_) control_backlog_ = 0;
    if (control_backlog_ > kMaxBacklog) return false;
    write_frame(*stream_, {.type = FrameType::control}, message);
    control_backlog_ += sizeof(FrameHeader) + message.size();
    control_mark_ = stream_->written_bytes();
    return true;
  }

  void close() override {
    if (stream_) stream_->close();
  }

  void trim() override {
    if (stream_) stream_->trim();
  }

 protected:
  TcpLink(SystemLoop& loop, LinkEvents& events)
      : loop_(loop), last_sign_of_life_(loop.now()), events_(events) {}

  bool is_open() const { return stream_ && stream_->is_open(); }

  // A request or a response, already consumed. Its data, if any, is next in the stream.
  virtual void on_frame(const Frame& frame) = 0;
  // The data that was asked for with expect_data() is all there.
  virtual void on_data() = 0;
  // A slot's next frame waits until what it last lent to the stream has left. An honest peer is
  // rarely that quick, and for a dishonest one this is back-pressure.
  virtual std::uint64_t loan_mark(std::uint32_t slot) const = 0;

  void expect_data(Bytes target) {
    expects_data_ = true;
    stream_->receive(target);
  }

  // Unless the last of its kind is still queued, so that they cannot pile up.
  void send_signal(FrameType type) {
    std::uint64_t& mark = signal_marks_[static_cast<std::size_t>(type)];
    if (!is_open() || stream_->sent_bytes() < mark) return;
    write_frame(*stream_, {.type = type});
    mark = stream_->written_bytes();
  }

  void fail(const Error& error) {
    close();
    events_.on_failed(error);
  }

  void fail_protocol(std::string_view why) { fail(Error(EPROTO, "protocol error", why)); }

  void on_input() override {
    ++info_.arrivals;
    // On a slow link, the peer's heartbeat waits behind its data for longer than it will wait.
    constexpr std::chrono::milliseconds kLongestQuiet{100};
    if (stream_->is_receiving() && loop_.now() - last_sign_of_life_ > kLongestQuiet) {
      last_sign_of_life_ = loop_.now();
      send_signal(FrameType::receiving);
    }
    work_taken_ = 0;
    while (is_open() && !stream_->is_receiving()) {
      if (std::exchange(expects_data_, false)) {
        on_data();
      } else if (work_taken_ >= Stream::kSharePerTurn) {
        return stream_->yield();
      } else if (!take_frame()) {
        return;
      }
    }
  }

  void on_sent() override {
    if (std::exchange(waits_for_send_, false)) stream_->wake();
  }

  void on_closed(int error) override {
    if (const std::string problem = stream_->tls_problem(); !problem.empty()) {
      fail(Error(EPROTO, "TLS failed", problem, "check the scheme, the port and both ends' keys"));
      return;
    }
    fail(error == 0 ? Error(ECONNRESET, "connection lost", "closed by the peer")
                    : Error(error, "connection lost"));
  }

  SystemLoop& loop_;
  TimePoint last_sign_of_life_;  // That we gave.
  LinkInfo info_;
  std::optional<Stream> stream_;

 private:
  bool take_frame() {
    Frame frame;
    const ParseResult result = parse_frame(stream_->input(), frame);
    if (result == ParseResult::malformed) fail_protocol("a frame is malformed");
    if (result != ParseResult::complete) return false;

    const FrameType type = frame.header.type;
    const bool names_slot =
        type == FrameType::read || type == FrameType::write || type == FrameType::response;
    if (names_slot && stream_->sent_bytes() < loan_mark(frame.header.slot)) {
      waits_for_send_ = true;
      return false;
    }
    if (type == FrameType::read && stream_->should_wait_for_room()) return false;
    stream_->consume(frame.size());
    if (type == FrameType::read) work_taken_ += Stream::share_of_read(frame.header.length);
    if (names_slot) {
      on_frame(frame);
    } else if (type == FrameType::heartbeat) {
      send_signal(FrameType::heartbeat_answer);
    } else if (type == FrameType::heartbeat_answer) {
      events_.on_heartbeat_answered();
    } else if (type == FrameType::control) {
      events_.on_control(frame.body);
    } else if (type != FrameType::receiving) {
      fail_protocol("a second greeting arrived");
    }
    return true;
  }

  LinkEvents& events_;
  std::size_t work_taken_ = 0;  // In this turn.
  bool expects_data_ = false;
  bool waits_for_send_ = false;
  std::array<std::uint64_t, static_cast<std::size_t>(FrameType::receiving) + 1> signal_marks_{};
  std::uint64_t control_mark_ = 0;
  std::size_t control_backlog_ = 0;
};

}  // namespace farblk
