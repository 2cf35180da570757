#include "nbd/handshake.h"

#include "core/log.h"
#include "core/net/local_peer.h"
#include "core/net/socket.h"
#include "core/net/tls.h"

namespace farblk::nbd {

Handshake::Handshake(SystemLoop& loop, Connection connection,
                     std::optional<Negotiation::Progress> progress,
                     std::shared_ptr<const TlsCredentials> credentials, Catalog& catalog,
                     Duration time_limit, Done done)
    : credentials_(std::move(credentials)),
      negotiation_(catalog, peer_of(connection.socket.get()), credentials_ != nullptr,
                   [this] { stream_.wake(); }),
      done_(std::move(done)),
      stream_(loop, std::move(connection), *this),
      deadline_(loop, [this] { abandon("it did not finish negotiating in time"); }) {
  if (progress) negotiation_.go_on_from(std::move(*progress));
  stream_.write(negotiation_.take_output());
  deadline_.start(time_limit);
}

// One answer at a time, so that a client which does not read cannot pile them up.
void Handshake::on_input() {
  while (stream_.unsent_bytes() == 0) {
    if (negotiation_.next() == Negotiation::Next::start_tls && !secure()) return;
    if (negotiation_.next() != Negotiation::Next::negotiate) {
      finish();
      return;
    }
    const std::size_t used = negotiation_.feed(stream_.input());
    if (used == 0) {
      if (input_ended_ && !negotiation_.waits_for_catalog()) abandon({});
      return;
    }
    stream_.consume(used);
    stream_.write(negotiation_.take_output());
  }
}

void Handshake::on_closed(int error) {
  input_ended_ = true;
  if (error == 0) {
    stream_.wake();
  } else if (!stream_.tls_problem().empty()) {
    abandon("TLS failed: " + stream_.tls_problem());
  } else {
    abandon({});
  }
}

// Returns whether TLS is up. Bytes that came too early are taken as ciphertext, and so fail.
bool Handshake::secure() {
  try {
    // The NBD specification requires TLS 1.2, and nbd-client 3.24 knows nothing newer.
    if (stream_.tls() == nullptr) {
      stream_.start_tls(std::make_shared<TlsSession>(credentials_, TlsSession::Oldest::tls_1_2));
    }
  } catch (const Error& error) {
    abandon(error.what());
    return false;
  }
  const auto& proof = stream_.tls()->proof();
  if (proof) {
    negotiation_.on_secured(proof->identity);
  } else if (input_ended_) {
    abandon({});
  }
  return proof != nullptr;
}

void Handshake::finish() {
  if (negotiation_.next() != Negotiation::Next::transmit) {
    abandon(negotiation_.complaint());
    return;
  }
  deadline_.cancel();
  done_(Outcome{stream_.release(), negotiation_.peer(), negotiation_.offer(),
                negotiation_.features()});
}

std::optional<ParkedConnection> Handshake::park() {
  auto progress = negotiation_.progress();
  if (!progress) {
    !credentials_&& negotiation_.next() == Negotiation::Next::transmit ? finish() : abandon({});
    return std::nullopt;
  }
  ParkedConnection parked{.connection = stream_.release(), .stage = std::move(*progress)};
  deadline_.cancel();
  done_(std::nullopt);
  return parked;
}

void Handshake::abandon(std::string_view complaint) {
  if (!stream_.is_open()) return;
  if (!complaint.empty()) {
    log::warning("dropped the NBD client at {}: {}", negotiation_.peer().address, complaint);
  }
  deadline_.cancel();
  stream_.close();
  done_(std::nullopt);
}

}  // namespace farblk::nbd
