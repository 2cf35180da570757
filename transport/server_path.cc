#include "transport/server_path.h"

#include "core/log.h"
#include "protocol/control.h"
#include "transport/checksum.h"
#include "transport/path_info.h"
#include "transport/server_session.h"

namespace farblk {
namespace {

// By default that is 30 s, which is also how long a kernel's client and ours wait for their slots.
constexpr int kHandshakeTimeoutsToPrepare = 3;

}  // namespace

ServerPath::ServerPath(ServerSession& session, PathInfo info, Incoming& incoming,
                       const Welcome& welcome)
    : session_(session),
      info_(std::move(info)),
      incarnation_(incoming.hello().incarnation),
      checksums_((welcome.features & kFeatureChecksum) != 0),
      accepted_at_(session.loop().now()),
      link_(incoming.accept(session.loop(), welcome, *this)) {
  info_.connected = true;
}

PathInfo ServerPath::info() const {
  PathInfo info = info_;
  copy_link_info(link_->info(), info);
  return info;
}

void ServerPath::close() {
  if (!std::exchange(info_.connected, false)) return;
  link_->close();
  session_.on_path_closed(*this);
}

void ServerPath::fail(std::string_view why) {
  if (!is_open()) return;
  log::at(session_.options().peer_log_level, "session {}: dropped the {} path from {}: {}",
          session_.name(), info_.link, peer().address, why);
  close();
}

void ServerPath::tick() {
  if (!is_open()) return;
  if (link_->is_preparing()) {
    // The client may have died meanwhile, and this path would keep its session and its claims.
    const Duration limit = kHandshakeTimeoutsToPrepare * session_.options().handshake_timeout;
    if (session_.loop().now() - accepted_at_ >= limit) fail(kAdapterHangs);
    return;
  }
  const std::uint64_t arrivals = link_->info().arrivals;
  const bool has_spoken = std::exchange(arrivals_seen_, arrivals) != arrivals;
  silent_ticks_ = link_->has_delivered() || has_spoken ? 0 : silent_ticks_ + 1;
  if (silent_ticks_ == 1) link_->send_heartbeat();
  if (silent_ticks_ >= kServerTicksPerTimeout) fail("the client fell silent");
  if (info_.stats.in_flight == 0 && ++idle_ticks_ == 2) link_->trim();
}

void ServerPath::on_request(const LinkRequest& request) {
  if (checksums_ && request.checksum != request_checksum(request)) {
    fail_checksum();
    return;
  }
  idle_ticks_ = 0;
  count_request(info_.stats, request);
  session_.on_request(*this, request);
}

void ServerPath::respond(const LinkRequest& request, int status, MappedBytes* mapped) {
  --info_.stats.in_flight;
  if (!is_open()) return;
  link_->respond({.slot = request.slot,
                  .status = status,
                  .checksum = checksums_ ? response_checksum(request, status) : 0,
                  .mapped = mapped});
}

void ServerPath::on_control(ConstBytes bytes) {
  const auto control = decode_control(bytes);
  if (!control) {
    fail_checksum();
  } else if (control->type == ControlType::fence) {
    session_.fence(control->incarnation, *this);
  } else if (control->type == ControlType::message) {
    session_.on_message(control->message);
  }
}

// The slot number may be what was damaged, so no answer is safe. The client fences this connection
// and sends its requests again.
void ServerPath::fail_checksum() {
  ++info_.stats.checksum_errors;
  fail("a checksum does not match");
}

void ServerPath::on_failed(const Error& error) {
  // Hanging up is also how a client says goodbye.
  if (error.code() == ECONNRESET && info_.stats.in_flight == 0) {
    close();
  } else {
    fail(error.what());
  }
}

}  // namespace farblk
