#pragma once

#include <list>

#include "core/net/acceptor.h"
#include "core/net/stream.h"
#include "transport/link.h"

namespace farblk {

// Accepts connections and waits for each one's hello.
class TcpListener final : public LinkListener {
 public:
  TcpListener(SystemLoop& loop, const Uri& uri, ListenParameters parameters);
  ~TcpListener() override;

  Uri uri() const override { return uri_; }

 private:
  class Handshake;
  void on_accepted(Fd socket);
  std::shared_ptr<TlsSession> new_tls_session() const;  // Null on a plain listener.

  SystemLoop& loop_;
  ListenParameters parameters_;
  std::list<Handshake> handshakes_;  // The oldest first.
  Acceptor acceptor_;
  Uri uri_;
};

}  // namespace farblk
