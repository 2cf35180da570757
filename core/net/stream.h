// A connected socket, batched in both directions: one receive takes in whatever has
// arrived, and all that is written during a turn leaves in one send.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "core/loop/system_loop.h"
#include "core/memory.h"
#include "core/net/tls_layer.h"
#include "core/page_pipe.h"

namespace farblk {

// A connection that belongs to no loop, on its way to a Stream.
struct Connection {
  Fd socket;
  std::vector<std::byte> unread;  // With TLS, at most Stream::kInputCapacity.
  std::vector<std::byte> unsent;
  std::shared_ptr<TlsSession> tls;  // Null for plain text.
};

class Stream {
 public:
  static constexpr std::size_t kInputCapacity = 128 << 10;

  // A handler takes requests for about this many bytes and then yields. The peer can then start on
  // the first answers, the data is sent while the CPU still caches it, and others get their turn.
  static constexpr std::size_t kSharePerTurn = 128 << 10;
  // What a read counts towards that. Large ones get a discount, since each send ends in a short
  // packet and wakes the peer.
  static constexpr std::size_t share_of_read(std::size_t length) {
    return std::clamp<std::size_t>(16 << 10, length / 8, length);
  }

  // Called from the loop, never from inside a call to the stream. A handler may close() the
  // stream from any of them, but destroy it only from on_closed.
  class Handler {
   public:
    // Bytes arrived, in input() or in the target of receive(); or wake() was called.
    virtual void on_input() = 0;
    virtual void on_sent() {}  // sent_bytes() grew.
    // The peer has finished sending, or is gone. It comes once, perhaps before its last input.
    virtual void on_hang_up() {}
    // The peer has finished sending (0), and writing still works; or the connection failed.
    // What is in input() stays readable.
    virtual void on_closed(int error) = 0;

   protected:
    ~Handler() = default;
  };

  Stream(SystemLoop& loop, Connection connection, Handler& handler);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { close(); }

  // Receiving goes on while there is room, so leaving input unconsumed is the back-pressure.
  ConstBytes input() const { return {buffer_->bytes().data() + begin_, end_ - begin_}; }
  void consume(std::size_t count) { begin_ += count; }
  // Directs the next bytes to `target`; large amounts go there without a copy. Returns whether it
  // is full already. If not, it is on loan, and input() is empty, while is_receiving().
  bool receive(Bytes target);
  bool is_receiving() const { return !target_.empty(); }
  std::size_t bytes_awaited() const { return target_.size(); }
  // What has arrived but is not in input() yet.
  std::size_t bytes_waiting() const;
  bool has_heard_peer() const { return has_heard_peer_; }
  // Has on_input() called again, for a handler that had to leave input unconsumed.
  void wake() { wake_.schedule(); }
  // The same, but not before the next turn, for a handler that has had its share of this one.
  void yield() { wake_.schedule_next_turn(); }

  void write(ConstBytes bytes);  // Copies them.
  // `bytes` are on loan until sent_bytes() reaches the written_bytes() of just after this call.
  void write_borrowed(ConstBytes bytes);
  // Sends straight from a file's mapping, at the end of this turn. What the socket does not take
  // then is copied to `room`, which is on loan as above. So a later write to the file changes
  // nothing. If the file cannot be read, sending fails with EIO.
  void write_mapped(MappedBytes mapped, Bytes room);
  // Whether that is likely to spare the copy.
  bool prefers_mapped() const { return !tls_ && !awaits_room_; }
  // Sends all that the pipe holds, which is on loan as above. Not with TLS, and not for a stream
  // that is to be released.
  void write_piped(PagePipe& pipe);
  // For a handler that is about to take a read. While a send of the last is briefly under way,
  // waiting is cheaper than copying. After a yes, on_input() is called when it is time to go on.
  bool should_wait_for_room();
  std::uint64_t written_bytes() const { return written_bytes_; }
  std::uint64_t sent_bytes() const { return sent_bytes_; }
  std::uint64_t unsent_bytes() const { return written_bytes_ - sent_bytes_; }

  // From now on, and also once sending has failed, what is written counts as sent at once.
  void discard_output();
  // For a peer whose last words matter. A broken connection then only discards the output: all that
  // had arrived is still delivered, and ends with on_closed(0).
  void outlast_failures() { outlasts_failures_ = true; }
  // For a peer that has stopped sending: makes room in input() for all that is still to be read.
  void make_room_for_the_rest();

  // From now on the connection is encrypted, and what is in input() counts as ciphertext. Nothing
  // may be unsent or on loan. Writes wait for the handshake, whose end calls on_input(). A failure
  // of TLS closes the stream with EPROTO.
  void start_tls(std::shared_ptr<TlsSession> session);
  const TlsSession* tls() const { return tls_ ? tls_->session().get() : nullptr; }
  std::string tls_problem() const;  // Empty unless TLS has failed.

  // Ends all loans and all calls to the handler at once. Unsent bytes are dropped.
  void close();
  bool is_open() const { return static_cast<bool>(socket_); }
  // Closes the stream but not the connection, for another loop or process. It ends all loans. With
  // TLS, nothing may be unsent. The result has no socket if what is unsent cannot be read.
  Connection release();
  // Frees the memory of an idle stream.
  void trim();

  int socket() const { return socket_.get(); }

 private:
  struct MappedPiece {
    std::size_t index = 0;  // Among the pieces of its batch.
    MappedBytes mapped;
    Bytes room;
  };

  struct PipedPiece {
    std::uint64_t start = 0;  // Among the written bytes.
    PagePipe* pipe = nullptr;
  };

  std::size_t capacity() const { return buffer_->bytes().size(); }
  void pump();
  void drop_unsent();
  void on_ready(int events);
  bool wants_input();
  void receive_some();
  int receive_into(Bytes first, Bytes second);
  int receive_from_backlog(Bytes first, Bytes second);
  int send_from(std::span<iovec> pieces, int flags = 0);
  int note_send(int result, std::size_t offered);
  int send_towards_pipe();
  void fill_target();
  void send_mapped();
  bool copy_mapped();
  int send_batch();
  void send_plaintext();
  void on_send_failed(int error);
  bool should_gather_output() const;
  void compact_input();
  void fail(int error);

  void pump_tls(TlsLayer& layer);
  bool decrypt_input(TlsSession& session);
  bool send_ciphertext(TlsLayer& layer);

  Handler& handler_;
  Fd socket_;
  bool input_ended_ = false;
  bool failed_ = false;
  bool may_have_input_ = false, has_hung_up_ = false, has_heard_peer_ = false;
  bool awaits_room_ = false, watches_room_ = false;  // In the socket, for sending.
  bool outlasts_failures_ = false, discards_output_ = false;

  std::unique_ptr<Region> buffer_ = std::make_unique<Region>(kInputCapacity);
  std::size_t begin_ = 0, end_ = 0;
  // What the connection brought along beyond that. It comes before the socket's bytes.
  std::vector<std::byte> backlog_;
  ConstBytes rest_of_backlog_;
  Bytes target_;
  bool expect_large_payload_ = false, has_wide_window_ = false;
  std::size_t received_since_send_ = 0;  // In large payloads.

  SendQueue output_;
  std::vector<MappedPiece> mapped_pieces_;  // In the batch that has not begun.
  std::vector<PipedPiece> piped_pieces_;    // They are not in `output_`.
  bool has_sent_mapped_ = false, has_piped_ = false;
  bool has_waited_in_vain_ = false;  // For the batch that is being sent.
  std::uint64_t written_bytes_ = 0, sent_bytes_ = 0;

  std::optional<TlsLayer> tls_;

  Task pump_, wake_;
  Timer room_wait_;
  EdgeWatcher watcher_;
};

}  // namespace farblk
