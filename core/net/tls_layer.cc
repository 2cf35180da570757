#include "core/net/tls_layer.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

namespace farblk {

ConstBytes TlsLayer::next_output(SendQueue& plaintext) {
  // Enough to share a system call, and little enough to stay in the cache.
  constexpr std::size_t kPlaintextPerSend = 256 << 10;
  if (session_->output().empty() && session_->can_write()) {
    for (const iovec piece : plaintext.next_pieces()) {
      const std::size_t count = std::min(piece.iov_len, kPlaintextPerSend - encrypted_bytes_);
      if (count == 0) break;
      session_->encrypt({static_cast<const std::byte*>(piece.iov_base), count});
      plaintext.consume(count);
      encrypted_bytes_ += count;
    }
    if (encrypted_bytes_ != 0) session_->flush();
  }
  return has_failed() ? ConstBytes() : session_->output();
}

std::size_t TlsLayer::consume_output(std::size_t count) {
  session_->consume_output(count);
  return session_->output().empty() ? std::exchange(encrypted_bytes_, 0) : 0;
}

void TlsLayer::send_last_words(int socket) {
  if (encrypted_bytes_ != 0) return;
  session_->say_goodbye();
  for (ConstBytes output = session_->output(); !output.empty(); output = session_->output()) {
    const ssize_t count = ::send(socket, output.data(), output.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count <= 0) break;
    session_->consume_output(count);
  }
}

}  // namespace farblk
