#pragma once

#include "core/net/send_queue.h"
#include "core/net/tls.h"

namespace farblk {

// Stands between an encrypted Stream's buffers, which hold plaintext, and its socket.
class TlsLayer {
 public:
  explicit TlsLayer(std::shared_ptr<TlsSession> session) : session_(std::move(session)) {}

  const std::shared_ptr<TlsSession>& session() const { return session_; }
  bool has_failed() const { return session_->state() == TlsSession::State::failed; }

  // Where the socket's next bytes go. Empty if there is no room, or after the last.
  Bytes input_room() { return has_ciphertext_ended_ ? Bytes() : session_->input_room(); }
  void end_input() { has_ciphertext_ended_ = true; }
  bool has_input_ended() const {
    return has_ciphertext_ended_ || session_->state() == TlsSession::State::peer_finished;
  }

  // What the socket is to send next. If nothing is left over, it encrypts more of `plaintext`.
  ConstBytes next_output(SendQueue& plaintext);
  // Returns how much plaintext counts as sent now. That is only with the last of its ciphertext, so
  // that closing then loses none.
  std::size_t consume_output(std::size_t count);
  void send_last_words(int socket);  // An alert or a goodbye, if the socket takes it at once.

 private:
  std::shared_ptr<TlsSession> session_;
  bool has_ciphertext_ended_ = false;
  std::size_t encrypted_bytes_ = 0;  // Plaintext whose ciphertext is being sent.
};

}  // namespace farblk
