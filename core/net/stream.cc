#include "core/net/stream.h"

#include <algorithm>
#include <climits>
#include <cstring>

#include "core/net/socket.h"
#include "core/net/tls.h"
#include "core/system.h"

namespace farblk {
namespace {

// Below this, a copy costs less than a scatter entry.
constexpr std::size_t kCopyLimit = 512;
// From this size, a system call of its own costs a payload less than a copy. After one such,
// another is likely, so only enough for its header is read ahead.
constexpr std::size_t kLargePayload = 32 << 10;
constexpr std::size_t kHeaderReadAhead = 2048;

// Cancelled means that the thread which ran the loop before has exited.
bool should_retry(int result) {
  return result == -EINTR || result == -EAGAIN || result == -ECANCELED;
}

}  // namespace

Stream::Stream(UringLoop& loop, Connection connection, Handler& handler)
    : handler_(handler),
      socket_(std::move(connection.socket)),
      end_(connection.unread.size()),
      tls_(std::move(connection.tls)),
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
      receive_(loop, [this](int result) { on_receive_done(result); }),
      send_(loop, [this](int result) { on_send_done(result); }) {
  FARBLK_CHECK(end_ <= kInputCapacity);
  std::ranges::copy(connection.unread, buffer_->bytes().begin());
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

void Stream::fill_target() {
  const std::size_t count = std::min(target_.size(), end_ - begin_);
  if (count == 0) return;
  std::memcpy(target_.data(), input().data(), count);
  consume(count);
  target_ = target_.subspan(count);
}

void Stream::write(ConstBytes bytes) {
  if (bytes.empty() || !is_open()) return;
  filling_.copies.insert(filling_.copies.end(), bytes.begin(), bytes.end());
  if (filling_.pieces.empty() || filling_.pieces.back().iov_base != nullptr) {
    filling_.pieces.push_back({});
  }
  filling_.pieces.back().iov_len += bytes.size();
  written_bytes_ += bytes.size();
  pump_.schedule();
}

void Stream::write_borrowed(ConstBytes bytes) {
  if (bytes.size() <= kCopyLimit || !is_open()) {
    write(bytes);
    return;
  }
  filling_.pieces.push_back({const_cast<std::byte*>(bytes.data()), bytes.size()});
  written_bytes_ += bytes.size();
  pump_.schedule();
}

void Stream::write_mapped(MappedBytes mapped, Bytes room) {
  if (!is_open() || room.empty()) return;
  filling_.pieces.push_back({const_cast<std::byte*>(mapped.bytes.data()), room.size()});
  mapped_pieces_.push_back({filling_.pieces.size() - 1, std::move(mapped), room});
  written_bytes_ += room.size();
  pump_.schedule();
}

void Stream::send_mapped() {
  const bool may_send = !tls_ && !send_.is_active() && next_piece_ == sending_.pieces.size();
  ssize_t sent = 0;
  if (may_send) {
    prepare_send();
    // If this fails for good, so does the send that follows the copies.
    sent = std::max<ssize_t>(sendmsg(socket(), &send_message_, MSG_NOSIGNAL | MSG_DONTWAIT), 0);
    sent_bytes_ += sent;
    advance_batch(sent);
  }
  has_sent_mapped_ = true;
  int error = 0;
  for (const auto& [index, mapped, room] : mapped_pieces_) {
    iovec& rest = (may_send ? sending_ : filling_).pieces[index];
    const Bytes copy = room.last(rest.iov_len);
    rest.iov_base = copy.data();
    if (error == 0)
      error = read_exactly(mapped.file, copy, mapped.offset + room.size() - copy.size());
  }
  mapped_pieces_.clear();
  if (error != 0) return on_send_done(-EIO);
  if (sent != 0) handler_.on_sent();
}

bool Stream::should_wait_for_room() {
  // Short, since other requests wait too. Behind a slow link, the copies cost nothing that counts.
  constexpr std::chrono::milliseconds kLongestWait{2};
  if (!has_sent_mapped_ || has_waited_in_vain_ || !send_.is_active()) return false;
  if (!room_wait_.is_running()) room_wait_.start(kLongestWait);
  return true;
}

void Stream::close() {
  // TLS sends its last words from here, and would read the mapping itself.
  if (!mapped_pieces_.empty()) failed_ = true;
  mapped_pieces_.clear();
  if (tls_ && is_open() && !failed_ && !discards_output_) send_last_ciphertext();
  receive_.cancel();
  send_.cancel();
  target_ = {};
  socket_.reset();
}

Connection Stream::release() {
  FARBLK_CHECK(unsent_bytes() == 0 && target_.empty());
  if (tls_) recall_ciphertext();
  if (const int count = receive_.cancel().value_or(0); count > 0) take_received(count);
  return {.socket = std::move(socket_),
          .unread = {input().begin(), input().end()},
          .tls = std::move(tls_)};
}

void Stream::trim() {
  if (!is_open() || begin_ != end_ || is_receiving() || unsent_bytes() != 0) return;
  filling_ = {};
  sending_ = {};
  next_piece_ = 0;
  if (tls_) {
    recall_ciphertext();
    tls_->trim();
  }
  if (const int count = receive_.cancel().value_or(0); count > 0) {
    take_received(count);
    wake();
  } else {
    discard_pages(buffer_->bytes());
    pump_.schedule();
  }
}

void Stream::discard_output() {
  discards_output_ = true;
  send_.cancel();
  shutdown(socket(), SHUT_WR);  // A peer that is still there must not wait for the rest.
  pump_.schedule();
}

void Stream::drop_unsent() {
  mapped_pieces_.clear();
  filling_ = {};
  sending_ = {};
  next_piece_ = 0;
  sent_bytes_ = written_bytes_;
  pump_.schedule();
  handler_.on_sent();
}

void Stream::make_room_for_the_rest() {
  if (!is_open()) return;
  // What arrives from here on is either counted below, or lands in the new buffer.
  if (const int count = receive_.cancel().value_or(0); count > 0) {
    tls_ ? tls_->add_input(count) : take_received(count);
  }
  const std::size_t in_socket = unread_bytes(socket());
  // With room to spare for what TLS holds, and to see the end.
  auto larger = std::make_unique<Region>(input().size() + in_socket + 2 * kInputCapacity);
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
  if (tls_) {
    pump_tls();
    return;
  }
  if (!send_.is_active() && unsent_bytes() != 0 && !should_gather_output()) start_send();
  if (!receive_.is_active() && !input_ended_) start_receive();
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
  return 2 * unread_bytes(socket()) > received_since_send_;
}

void Stream::compact_input() {
  if (begin_ == 0) return;
  std::memmove(buffer_->bytes().data(), input().data(), input().size());
  end_ -= std::exchange(begin_, 0);
}

void Stream::start_receive() {
  compact_input();
  std::byte* buffer = buffer_->bytes().data();
  std::size_t room = capacity() - end_;
  if (room == 0) return;
  if (expect_large_payload_) room = std::min(room, kHeaderReadAhead);
  if (target_.empty()) expect_large_payload_ = false;
  receive_pieces_ = {{{target_.data(), target_.size()}, {buffer + end_, room}}};
  receive_message_ = {.msg_iov = receive_pieces_.data(), .msg_iovlen = receive_pieces_.size()};
  receive_.start([&](io_uring_sqe* entry) {
    if (target_.empty()) {
      io_uring_prep_recv(entry, socket(), buffer + end_, room, 0);
    } else {
      io_uring_prep_recvmsg(entry, socket(), &receive_message_, 0);
    }
  });
}

void Stream::take_received(std::size_t count) {
  const std::size_t direct = std::min(count, receive_pieces_[0].iov_len);
  target_ = target_.subspan(direct);
  end_ += count - direct;
  fill_target();
}

void Stream::on_receive_done(int result) {
  pump_.schedule();
  if (result < 0 && !should_retry(result) && outlasts_failures_) {
    discard_output();
    result = 0;
  }
  if (tls_ && result >= 0) {
    tls_->add_input(result);
    ciphertext_ended_ = result == 0;
  } else if (result > 0) {
    take_received(result);
    if (!wake_.is_linked()) handler_.on_input();  // Else its turn is still to come.
  } else if (result == 0) {
    input_ended_ = true;
    handler_.on_closed(0);
  } else if (!should_retry(result)) {
    fail(-result);
  }
}

void Stream::begin_batch() {
  std::swap(sending_, filling_);
  filling_.copies.clear();
  filling_.pieces.clear();
  next_piece_ = 0;
  std::byte* copy = sending_.copies.data();
  for (iovec& piece : sending_.pieces) {
    if (piece.iov_base == nullptr) piece.iov_base = std::exchange(copy, copy + piece.iov_len);
  }
}

void Stream::advance_batch(std::size_t count) {
  while (count > 0) {
    iovec& piece = sending_.pieces[next_piece_];
    const std::size_t taken = std::min(count, piece.iov_len);
    piece = {static_cast<std::byte*>(piece.iov_base) + taken, piece.iov_len - taken};
    if (piece.iov_len == 0) ++next_piece_;
    count -= taken;
  }
}

void Stream::prepare_send() {
  received_since_send_ = 0;
  if (next_piece_ == sending_.pieces.size()) begin_batch();
  const std::span pieces = std::span(sending_.pieces).subspan(next_piece_);
  send_message_ = {.msg_iov = pieces.data(),
                   .msg_iovlen = std::min<std::size_t>(pieces.size(), IOV_MAX)};
}

void Stream::start_send() {
  prepare_send();
  send_.start([&](io_uring_sqe* entry) {
    io_uring_prep_sendmsg(entry, socket(), &send_message_, MSG_NOSIGNAL);
  });
}

void Stream::on_send_done(int result) {
  pump_.schedule();
  if (result < 0) {
    if (!should_retry(result)) outlasts_failures_ ? discard_output() : fail(-result);
    return;
  }
  if (tls_) {
    on_ciphertext_sent(result);
    return;
  }
  sent_bytes_ += result;
  advance_batch(result);
  if (next_piece_ == sending_.pieces.size()) {
    has_waited_in_vain_ = false;
    if (room_wait_.is_running()) wake();
    room_wait_.cancel();
  }
  handler_.on_sent();
}

void Stream::fail(int error) {
  failed_ = true;
  receive_.cancel();
  send_.cancel();
  handler_.on_closed(error);
}

}  // namespace farblk
