// The part of Stream that runs when the connection is encrypted. The socket then carries the
// session's buffers, and the stream's own hold plaintext.
#include <algorithm>

#include "core/net/stream.h"
#include "core/net/tls.h"

namespace farblk {
namespace {

// Enough to share a system call, and little enough to stay in the cache.
constexpr std::size_t kPlaintextPerSend = 256 << 10;

}  // namespace

void Stream::start_tls(std::shared_ptr<TlsSession> session) {
  static_assert(kInputCapacity <= TlsSession::kInputCapacity);
  FARBLK_CHECK(!tls_ && unsent_bytes() == 0 && target_.empty());
  tls_ = std::move(session);
  std::ranges::copy(input(), tls_->input_room().begin());
  tls_->add_input(end_ - begin_);
  begin_ = end_ = 0;
  ciphertext_ended_ = input_ended_;
  pump_.schedule();
}

std::string Stream::tls_problem() const { return tls_ ? tls_->problem() : ""; }

void Stream::pump_tls() {
  const bool was_handshaking = tls_->state() == TlsSession::State::handshaking;
  const bool has_news = decrypt_input() || (was_handshaking && tls_->can_write());
  if (has_news) wake();
  if (may_have_input_ && wants_input()) watcher_.report_next_turn();
  if (!awaits_room_ && !discards_output_ && send_ciphertext()) return;
  if (has_news) return;

  const bool has_room = is_receiving() || end_ < capacity();
  if (tls_->state() == TlsSession::State::failed) {
    send_last_ciphertext();
    fail(EPROTO);
  } else if (!input_ended_ && has_room &&
             (ciphertext_ended_ || tls_->state() == TlsSession::State::peer_finished)) {
    input_ended_ = true;
    handler_.on_closed(0);
  }
}

// Returns whether any plaintext arrived.
bool Stream::decrypt_input() {
  compact_input();
  bool arrived = false;
  while (is_receiving() || end_ < capacity()) {
    const std::size_t count =
        tls_->decrypt(is_receiving() ? target_ : buffer_->bytes().subspan(end_));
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
bool Stream::send_ciphertext() {
  if (tls_->output().empty() && tls_->can_write() && unsent_bytes() != 0) encrypt_output();
  const ConstBytes output = tls_->output();
  if (output.empty() || tls_->state() == TlsSession::State::failed) return false;
  iovec piece{const_cast<std::byte*>(output.data()), output.size()};
  const int result = send_from({&piece, 1});
  pump_.schedule();
  if (result < 0) {
    on_send_failed(-result);
    return true;
  }
  tls_->consume_output(result);
  // Plaintext counts as sent only with the last of its ciphertext, so that closing then loses none.
  if (tls_->output().empty() && encrypted_bytes_ != 0) {
    sent_bytes_ += std::exchange(encrypted_bytes_, 0);
    handler_.on_sent();
  }
  return true;
}

void Stream::encrypt_output() {
  if (next_piece_ == sending_.pieces.size()) begin_batch();
  while (next_piece_ < sending_.pieces.size() && encrypted_bytes_ < kPlaintextPerSend) {
    const iovec piece = sending_.pieces[next_piece_];
    const std::size_t count = std::min(piece.iov_len, kPlaintextPerSend - encrypted_bytes_);
    tls_->encrypt({static_cast<const std::byte*>(piece.iov_base), count});
    advance_batch(count);
    encrypted_bytes_ += count;
  }
  tls_->flush();
}

// An alert or a goodbye, if the socket takes it at once.
void Stream::send_last_ciphertext() {
  if (encrypted_bytes_ != 0) return;
  tls_->say_goodbye();
  for (ConstBytes output = tls_->output(); !output.empty(); output = tls_->output()) {
    const ssize_t count =
        ::send(socket(), output.data(), output.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count <= 0) break;
    tls_->consume_output(count);
  }
}

}  // namespace farblk
