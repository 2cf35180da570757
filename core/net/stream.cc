#include "core/net/stream.h"

#include <poll.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "core/net/socket.h"
#include "core/system.h"

namespace farblk {
namespace {

// Below this, a copy costs less than a scatter entry.
constexpr std::size_t kCopyLimit = 512;
// From this size, a system call of its own costs a payload less than a copy. After one such,
// another is likely, so only enough for its header is read ahead.
constexpr std::size_t kLargePayload = 32 << 10;
constexpr std::size_t kHeaderReadAhead = 2048;

constexpr unsigned kEnd = POLLRDHUP | POLLHUP | POLLERR;
constexpr unsigned kInputOrEnd = POLLIN | kEnd;

}  // namespace

Stream::Stream(SystemLoop& loop, Connection connection, Handler& handler)
    : handler_(handler),
      socket_(std::move(connection.socket)),
      end_(std::min(connection.unread.size(), kInputCapacity)),
      pump_(loop, [this] { pump(); }),
      wake_(loop,
            [this] {
              if (!is_open()) return;
              pump_.schedule();
              handler_.on_input();
            }),
      room_wait_(loop,
                 [this] {
                   has_waited_in_vain_ = true;
                   wake();
                 }),
      watcher_(loop, [this](int events) { on_ready(events); }) {
  if (connection.tls) tls_.emplace(std::move(connection.tls));
  watcher_.watch(socket(), kInputOrEnd);
  std::copy_n(connection.unread.begin(), end_, buffer_->bytes().begin());
  if (connection.unread.size() > end_) {
    FARBLK_CHECK(!tls_);
    backlog_ = std::move(connection.unread);
    rest_of_backlog_ = std::span(backlog_).subspan(end_);
    may_have_input_ = true;
  }
  write(connection.unsent);
  if (end_ > 0) wake();
  pump_.schedule();
}

bool Stream::receive(Bytes target) {
  target_ = target;
  expect_large_payload_ = target.size() >= kLargePayload;
  if (expect_large_payload_) received_since_send_ += target.size();
  if (expect_large_payload_ && !std::exchange(has_wide_window_, true))
    widen_receive_window(socket());
  fill_target();
  if (!target_.empty()) pump_.schedule();
  return target_.empty();
}

std::size_t Stream::bytes_waiting() const {
  return rest_of_backlog_.size() + unread_bytes(socket());
}

void Stream::fill_target() {
  const std::size_t count = std::min(target_.size(), end_ - begin_);
  if (count == 0) return;
  std::memcpy(target_.data(), input().data(), count);
  consume(count);
  target_ = target_.subspan(count);
}

void Stream::write(ConstBytes bytes) {
  if (bytes.empty() || !is_open()) return;
  output_.add_copy(bytes);
  written_bytes_ += bytes.size();
  pump_.schedule();
}

void Stream::write_borrowed(ConstBytes bytes) {
  if (bytes.size() <= kCopyLimit || !is_open()) {
    write(bytes);
    return;
  }
  output_.add_borrowed(bytes);
  written_bytes_ += bytes.size();
  pump_.schedule();
}

void Stream::write_mapped(MappedBytes mapped, Bytes room) {
  if (!is_open() || room.empty()) return;
  const std::size_t index = output_.add_borrowed({mapped.bytes.data(), room.size()});
  mapped_pieces_.push_back({index, std::move(mapped), room});
  written_bytes_ += room.size();
  pump_.schedule();
}

void Stream::write_piped(PagePipe& pipe) {
  if (!is_open()) return;
  // Or a peer that has lost its access could go on to read what the next user writes.
  if (!std::exchange(has_piped_, true)) drop_unsent_at_close(socket());
  piped_pieces_.push_back({written_bytes_, &pipe});
  written_bytes_ += pipe.held();
  pump_.schedule();
}

void Stream::send_mapped() {
  const bool may_send = !tls_ && !awaits_room_ && output_.is_between_batches();
  // If this fails for good, so does the send that follows the copies.
  const int sent = may_send ? send_batch() : 0;
  has_sent_mapped_ = true;
  if (!copy_mapped()) return on_send_failed(EIO);
  if (sent > 0) handler_.on_sent();
}

// Returns whether the files could be read.
bool Stream::copy_mapped() {
  int error = 0;
  for (const auto& [index, mapped, room] : mapped_pieces_) {
    iovec& rest = output_.piece(index);
    const Bytes copy = room.last(rest.iov_len);
    rest.iov_base = copy.data();
    if (error == 0)
      error = read_exactly(mapped.file, copy, mapped.offset + room.size() - copy.size());
  }
  mapped_pieces_.clear();
  return error == 0;
}

bool Stream::should_wait_for_room() {
  // Short, since other requests wait too. Behind a slow link, the copies cost nothing that counts.
  constexpr std::chrono::milliseconds kLongestWait{2};
  if (!has_sent_mapped_ || has_waited_in_vain_ || !awaits_room_) return false;
  if (!room_wait_.is_running()) room_wait_.start(kLongestWait);
  return true;
}

void Stream::close() {
  // TLS sends its last words from here, and would read the mapping itself.
  if (!mapped_pieces_.empty()) failed_ = true;
  mapped_pieces_.clear();
  piped_pieces_.clear();
  if (tls_ && is_open() && !failed_ && !discards_output_) tls_->send_last_words(socket());
  watcher_.cancel();
  target_ = {};
  socket_.reset();
}

Connection Stream::release() {
  FARBLK_CHECK(!tls_ || unsent_bytes() == 0);
  if (!copy_mapped()) {
    close();
    return {};
  }
  watcher_.cancel();
  target_ = {};
  Connection connection{.socket = std::move(socket_),
                        .unread = {input().begin(), input().end()},
                        .unsent = output_.take_all(),
                        .tls = tls_ ? tls_->session() : nullptr};
  std::ranges::copy(rest_of_backlog_, std::back_inserter(connection.unread));
  tls_.reset();
  return connection;
}

void Stream::trim() {
  if (!is_open() || begin_ != end_ || is_receiving() || unsent_bytes() != 0) return;
  output_.clear();
  if (tls_) tls_->session()->trim();
  discard_pages(buffer_->bytes());
}

void Stream::discard_output() {
  discards_output_ = true;
  awaits_room_ = false;
  shutdown(socket(), SHUT_WR);  // A peer that is still there must not wait for the rest.
  pump_.schedule();
}

void Stream::drop_unsent() {
  mapped_pieces_.clear();
  piped_pieces_.clear();
  output_.clear();
  sent_bytes_ = written_bytes_;
  pump_.schedule();
  handler_.on_sent();
}

void Stream::make_room_for_the_rest() {
  if (!is_open()) return;
  // With room to spare for what TLS holds, and to see the end.
  auto larger = std::make_unique<Region>(input().size() + bytes_waiting() + 2 * kInputCapacity);
  std::ranges::copy(input(), larger->bytes().begin());
  end_ -= std::exchange(begin_, 0);
  buffer_ = std::move(larger);
  wake();
}

void Stream::pump() {
  if (!is_open() || failed_) return;
  if (discards_output_ && unsent_bytes() != 0) return drop_unsent();
  if (!mapped_pieces_.empty()) {
    pump_.schedule();  // For the rest, since the handler may do anything meanwhile.
    return send_mapped();
  }
  if (tls_) return pump_tls(*tls_);
  if (may_have_input_ && wants_input()) watcher_.report_next_turn();
  if (!awaits_room_ && unsent_bytes() != 0 && !should_gather_output()) send_plaintext();
}

void Stream::on_ready(int events) {
  pump_.schedule();
  if ((events & kInputOrEnd) != 0) may_have_input_ = true;
  if ((events & (POLLOUT | POLLHUP | POLLERR)) != 0) awaits_room_ = false;
  if ((events & kEnd) != 0 && !std::exchange(has_hung_up_, true)) handler_.on_hang_up();
  if (may_have_input_ && wants_input()) receive_some();
}

bool Stream::wants_input() {
  if (!is_open() || failed_) return false;
  if (tls_) return !tls_->input_room().empty();
  return !input_ended_ && end_ - begin_ < capacity();
}

// A send costs as much as receiving some ten KiB. So short messages wait for the next ones while
// the peer is far enough ahead not to miss them. Since data is waiting, the receive that is due
// ends at once, and brings us back here.
bool Stream::should_gather_output() const {
  constexpr std::size_t kMostGathered = 1 << 20;
  if (target_.empty() || !expect_large_payload_ || unsent_bytes() >= kPageSize ||
      received_since_send_ > kMostGathered) {
    return false;
  }
  return 2 * bytes_waiting() > received_since_send_;
}

void Stream::compact_input() {
  if (begin_ == 0) return;
  std::memmove(buffer_->bytes().data(), input().data(), input().size());
  end_ -= std::exchange(begin_, 0);
}

// Returns the count, or a negative errno value.
int Stream::receive_into(Bytes first, Bytes second) {
  if (!rest_of_backlog_.empty()) return receive_from_backlog(first, second);
  std::array<iovec, 2> pieces{{{first.data(), first.size()}, {second.data(), second.size()}}};
  msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  const ssize_t count = first.empty() ? recv(socket(), second.data(), second.size(), MSG_DONTWAIT)
                                      : recvmsg(socket(), &message, MSG_DONTWAIT);
  // A short count shows that the socket is empty, without a call that fails. The end of the input
  // may be behind it, though, and will not be reported again.
  const bool is_short = count > 0 && std::cmp_less(count, first.size() + second.size());
  if ((is_short && !has_hung_up_) || (count < 0 && errno == EAGAIN)) may_have_input_ = false;
  has_heard_peer_ |= count > 0;
  return count < 0 ? -errno : static_cast<int>(count);
}

int Stream::receive_from_backlog(Bytes first, Bytes second) {
  std::size_t total = 0;
  for (const Bytes room : {first, second}) {
    const std::size_t count = std::min(room.size(), rest_of_backlog_.size());
    std::ranges::copy(rest_of_backlog_.first(count), room.begin());
    rest_of_backlog_ = rest_of_backlog_.subspan(count);
    total += count;
  }
  if (rest_of_backlog_.empty()) std::exchange(backlog_, {});
  return static_cast<int>(total);
}

// Once per turn, so that each peer gets its share.
void Stream::receive_some() {
  if (!tls_) compact_input();
  Bytes room = tls_ ? tls_->input_room() : buffer_->bytes().subspan(end_);
  if (!tls_ && expect_large_payload_) room = room.first(std::min(room.size(), kHeaderReadAhead));
  int result = receive_into(tls_ ? Bytes() : target_, room);
  if (result == -EAGAIN || result == -EINTR) return;
  if (result < 0 && outlasts_failures_) {
    discard_output();
    result = 0;
  }
  if (result < 0) return fail(-result);
  if (tls_) {
    result == 0 ? tls_->end_input() : tls_->session()->add_input(result);
  } else if (result > 0) {
    if (target_.empty()) expect_large_payload_ = false;
    const std::size_t direct = std::min<std::size_t>(result, target_.size());
    target_ = target_.subspan(direct);
    end_ += result - direct;
    if (!wake_.is_linked()) handler_.on_input();  // Else its turn is still to come.
  } else {
    input_ended_ = true;
    handler_.on_closed(0);
  }
}

// Returns the count, which may be 0, or a negative errno value.
int Stream::send_from(std::span<iovec> pieces, int flags) {
  flags |= MSG_NOSIGNAL | MSG_DONTWAIT;
  const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  const ssize_t count = pieces.size() == 1
                            ? ::send(socket(), pieces[0].iov_base, pieces[0].iov_len, flags)
                            : sendmsg(socket(), &message, flags);
  std::size_t offered = 0;
  for (const iovec& piece : pieces) offered += piece.iov_len;
  return note_send(count < 0 ? -errno : static_cast<int>(count), offered);
}

int Stream::note_send(int result, std::size_t offered) {
  if (result < 0 && result != -EAGAIN && result != -EINTR) return result;
  const int count = std::max(result, 0);
  awaits_room_ = std::cmp_less(count, offered);
  // Only while it matters: a Unix socket reports room whenever the peer reads.
  if (std::exchange(watches_room_, awaits_room_) || awaits_room_)
    watcher_.watch(socket(), kInputOrEnd | (awaits_room_ ? POLLOUT : 0));
  return count;
}

// Sends what comes before the first pipe, or else from that.
int Stream::send_towards_pipe() {
  const auto [start, pipe] = piped_pieces_.front();
  if (sent_bytes_ >= start) {
    const std::size_t offered = pipe->held();
    const int result = note_send(pipe->send_to(socket()), offered);
    if (pipe->held() == 0) piped_pieces_.erase(piped_pieces_.begin());
    if (result > 0) sent_bytes_ += result;
    return result;
  }
  const std::span pieces = output_.next_pieces();
  std::array<iovec, 64> before{};
  std::size_t count = 0;
  for (std::uint64_t left = start - sent_bytes_;
       left != 0 && count < std::min(pieces.size(), before.size()); ++count) {
    before.at(count) = {pieces[count].iov_base, std::min<std::size_t>(pieces[count].iov_len, left)};
    left -= before.at(count).iov_len;
  }
  const int result = send_from(std::span(before).first(count), MSG_MORE);
  if (result <= 0) return result;
  sent_bytes_ += result;
  output_.consume(result);
  return result;
}

int Stream::send_batch() {
  received_since_send_ = 0;
  if (!piped_pieces_.empty()) return send_towards_pipe();
  const std::span pieces = output_.next_pieces();
  const int result = send_from(pieces.first(std::min<std::size_t>(pieces.size(), IOV_MAX)));
  if (result <= 0) return result;
  sent_bytes_ += result;
  output_.consume(result);
  return result;
}

void Stream::send_plaintext() {
  const int result = send_batch();
  if (result < 0) return on_send_failed(-result);
  if (!awaits_room_ && unsent_bytes() != 0) pump_.schedule();
  if (output_.is_between_batches()) {
    has_waited_in_vain_ = false;
    if (room_wait_.is_running()) wake();
    room_wait_.cancel();
  }
  if (result > 0) handler_.on_sent();
}

void Stream::start_tls(std::shared_ptr<TlsSession> session) {
  static_assert(kInputCapacity <= TlsSession::kInputCapacity);
  FARBLK_CHECK(!tls_ && unsent_bytes() == 0 && target_.empty());
  std::ranges::copy(input(), session->input_room().begin());
  session->add_input(end_ - begin_);
  begin_ = end_ = 0;
  tls_.emplace(std::move(session));
  if (input_ended_) tls_->end_input();
  pump_.schedule();
}

std::string Stream::tls_problem() const { return tls_ ? tls()->problem() : ""; }

void Stream::pump_tls(TlsLayer& layer) {
  TlsSession& session = *layer.session();
  const bool was_handshaking = session.state() == TlsSession::State::handshaking;
  const bool has_news = decrypt_input(session) || (was_handshaking && session.can_write());
  if (has_news) wake();
  if (may_have_input_ && wants_input()) watcher_.report_next_turn();
  if ((!awaits_room_ && !discards_output_ && send_ciphertext(layer)) || has_news) return;

  if (layer.has_failed()) {
    layer.send_last_words(socket());
    fail(EPROTO);
  } else if (!input_ended_ && (is_receiving() || end_ < capacity()) && layer.has_input_ended()) {
    input_ended_ = true;
    handler_.on_closed(0);
  }
}

// Returns whether any plaintext arrived.
bool Stream::decrypt_input(TlsSession& session) {
  compact_input();
  bool arrived = false;
  while (is_receiving() || end_ < capacity()) {
    const std::size_t count =
        session.decrypt(is_receiving() ? target_ : buffer_->bytes().subspan(end_));
    if (count == 0) break;
    arrived = true;
    if (!is_receiving()) {
      end_ += count;
    } else if (target_ = target_.subspan(count); target_.empty()) {
      break;  // What follows may have a target too.
    }
  }
  return arrived;
}

// Returns whether it has sent or failed, and so has perhaps called the handler.
bool Stream::send_ciphertext(TlsLayer& layer) {
  const ConstBytes ciphertext = layer.next_output(output_);
  if (ciphertext.empty()) return false;
  iovec piece{const_cast<std::byte*>(ciphertext.data()), ciphertext.size()};
  const int result = send_from({&piece, 1});
  pump_.schedule();
  if (result < 0) {
    on_send_failed(-result);
  } else if (const std::size_t sent = layer.consume_output(result); sent != 0) {
    sent_bytes_ += sent;
    handler_.on_sent();
  }
  return true;
}

void Stream::on_send_failed(int error) { outlasts_failures_ ? discard_output() : fail(error); }

void Stream::fail(int error) {
  failed_ = true;
  handler_.on_closed(error);
}

}  // namespace farblk
