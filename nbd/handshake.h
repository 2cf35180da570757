#pragma once

#include "core/net/stream.h"
#include "core/net/tls_credentials.h"
#include "nbd/parked_connection.h"

namespace farblk::nbd {

// Runs a Negotiation on a socket, within a time limit.
class Handshake final : private Stream::Handler {
 public:
  struct Outcome {
    Connection connection;
    Peer peer;
    Offer offer;
    Features features;
  };
  // Runs once, with nothing if the client opened no export. It must not destroy the handshake.
  using Done = std::function<void(std::optional<Outcome>)>;

  // With credentials, the client must start TLS. With `progress`, it goes on for a predecessor.
  Handshake(SystemLoop& loop, Connection connection, std::optional<Negotiation::Progress> progress,
            std::shared_ptr<const TlsCredentials> credentials, Catalog& catalog,
            Duration time_limit, Done done);

  // Both end it. The first gives what a successor can go on with, if the client has no export yet.
  std::optional<ParkedConnection> park();
  void abandon(std::string_view complaint);

 private:
  void on_input() override;
  void on_sent() override { stream_.wake(); }
  void on_closed(int error) override;
  bool secure();
  void finish();

  std::shared_ptr<const TlsCredentials> credentials_;
  Negotiation negotiation_;
  Done done_;
  bool input_ended_ = false;
  Stream stream_;
  Timer deadline_;
};

}  // namespace farblk::nbd
