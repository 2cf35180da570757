#include "storage/nbd/upstream_connection.h"

#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <chrono>

#include "core/text.h"

namespace farblk {
namespace {

using Start = UpstreamConnection::Start;

constexpr std::chrono::seconds kUpstreamConnectLimit{5};
constexpr std::uint64_t kMaxCommandRange = 1 << 30;  // For commands that carry no data.
constexpr std::uint64_t kMaxZeroPayload = 1 << 20;

int libnbd_errno() { return nbd_get_errno() != 0 ? nbd_get_errno() : EIO; }

Error upstream_error(const std::string& uri, int code, std::string_view why) {
  return {code, "cannot connect to " + printable(uri), printable(why),
          "check that the NBD server runs, has that export and has room for a client"};
}

Error upstream_error(const std::string& uri) {
  const char* why = nbd_get_error();
  return upstream_error(uri, libnbd_errno(), why != nullptr ? why : "the server hung up");
}

// Finds out during idle times that the server's host has gone, before a request has to.
void detect_dead_host(int socket) {
  const int on = 1;
  const int seconds = 5;
  setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
  setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof seconds);
}

UpstreamConnection::Handle start_connecting(const std::string& uri, bool only_to_ask) {
  UpstreamConnection::Handle handle(nbd_create(), nbd_close);
  if (!handle || nbd_set_uri_allow_local_file(handle.get(), true) != 0 ||
      nbd_set_opt_mode(handle.get(), only_to_ask) != 0 ||
      nbd_add_meta_context(handle.get(), LIBNBD_CONTEXT_BASE_ALLOCATION) != 0 ||
      nbd_aio_connect_uri(handle.get(), uri.c_str()) != 0) {
    throw upstream_error(uri);
  }
  return handle;
}

void wait_while_connecting(nbd_handle* handle, const std::string& uri,
                           const std::stop_token& stop) {
  constexpr int kPollMilliseconds = 50;
  const auto deadline = std::chrono::steady_clock::now() + kUpstreamConnectLimit;
  while (nbd_aio_is_connecting(handle) == 1) {
    if (stop.stop_requested() || std::chrono::steady_clock::now() >= deadline) {
      throw upstream_error(uri, ETIMEDOUT, "it does not answer");
    }
    if (nbd_poll(handle, kPollMilliseconds) < 0) throw upstream_error(uri);
  }
}

Start issued(std::int64_t cookie, std::uint64_t length) {
  if (cookie >= 0) return {Start::Outcome::sent, length};
  return {Start::Outcome::finished, length, libnbd_errno()};
}

}  // namespace

UpstreamConnection::UpstreamConnection(const std::string& uri, const std::stop_token& stop)
    : handle_(start_connecting(uri, false)) {
  wait_while_connecting(handle(), uri, stop);
  if (nbd_aio_is_ready(handle()) != 1 || nbd_get_size(handle()) < 0) throw upstream_error(uri);
  read_abilities();
  detect_dead_host(nbd_aio_get_fd(handle()));
}

// An idle connection takes the goodbye at once. A busy one gets none: the server would finish
// writes that we may be about to send again.
UpstreamConnection::~UpstreamConnection() {
  if (nbd_aio_is_ready(handle()) == 1 && nbd_aio_in_flight(handle()) == 0)
    nbd_aio_disconnect(handle(), 0);
}

void UpstreamConnection::probe(const std::string& uri) {
  int result = 0;  // Before the handle, which may still report to it when it is closed.
  const Handle handle = start_connecting(uri, true);
  wait_while_connecting(handle.get(), uri, {});
  if (nbd_aio_is_ready(handle.get()) == 1) return;       // An old server, which does not negotiate.
  const auto keep_result = [](void* kept, int* error) {  // NOLINT(readability-non-const-parameter)
    *static_cast<int*>(kept) = *error;
    return 1;
  };
  if (nbd_aio_opt_info(handle.get(), {.callback = keep_result, .user_data = &result}) != 0)
    throw upstream_error(uri);
  wait_while_connecting(handle.get(), uri, {});
  nbd_aio_opt_abort(handle.get());
  if (result != 0 && result != ENOTSUP) throw upstream_error(uri, result, "it refuses that export");
}

void UpstreamConnection::read_abilities() {
  const auto constraint = [this](int kind, std::int64_t otherwise) {
    const std::int64_t size = nbd_get_block_size(handle(), kind);
    return static_cast<std::uint32_t>(size > 0 ? std::min<std::int64_t>(size, kUsualMaxTransfer)
                                               : otherwise);
  };
  geometry_.size = nbd_get_size(handle());
  geometry_.block_size = constraint(LIBNBD_SIZE_MINIMUM, 1);
  geometry_.preferred_block_size = constraint(LIBNBD_SIZE_PREFERRED, kPageSize);
  geometry_.read_only = nbd_is_read_only(handle()) == 1;
  geometry_.rotational = nbd_is_rotational(handle()) == 1;
  const std::uint32_t most = constraint(LIBNBD_SIZE_MAXIMUM, kUsualMaxTransfer);
  max_transfer_ = std::max(most - most % geometry_.block_size, geometry_.block_size);
}

bool UpstreamConnection::is_lost() const {
  return nbd_aio_is_dead(handle()) == 1 || nbd_aio_is_closed(handle()) == 1;
}

Start UpstreamConnection::start(Io& io, std::uint64_t progress, nbd_extent_callback extents,
                                nbd_completion_callback completion) {
  nbd_handle* nbd = handle();
  const std::uint64_t offset = io.offset + progress;
  const std::uint64_t rest = io.length - progress;
  const std::uint64_t payload = std::min(rest, max_transfer_);
  const std::uint64_t range = std::min(rest, kMaxCommandRange);
  switch (io.kind) {
    case IoKind::read:
      return issued(nbd_aio_pread(nbd, io.data + progress, payload, offset, completion, 0),
                    payload);
    case IoKind::write:
      return issued(nbd_aio_pwrite(nbd, io.data + progress, payload, offset, completion, 0),
                    payload);
    case IoKind::flush:
      if (nbd_can_flush(nbd) != 1) break;
      return issued(nbd_aio_flush(nbd, completion, 0), rest);
    case IoKind::trim:
      if (nbd_can_trim(nbd) != 1) break;
      return issued(nbd_aio_trim(nbd, range, offset, completion, 0), range);
    case IoKind::zero:
      return start_zero(io, progress, completion);
    case IoKind::prefetch:
      if (nbd_can_cache(nbd) != 1) break;
      return issued(nbd_aio_cache(nbd, payload, offset, completion, 0), rest);
    case IoKind::extents:
      if (nbd_can_meta_context(nbd, LIBNBD_CONTEXT_BASE_ALLOCATION) != 1) break;
      return issued(nbd_aio_block_status(nbd, range, offset, extents, completion, 0), rest);
  }
  return {Start::Outcome::finished, rest};
}

Start UpstreamConnection::start_zero(const Io& io, std::uint64_t progress,
                                     nbd_completion_callback completion) {
  const std::uint64_t offset = io.offset + progress;
  const std::uint64_t rest = io.length - progress;
  if (io.fast_only && nbd_can_fast_zero(handle()) != 1) {
    return {Start::Outcome::finished, rest, ENOTSUP};
  }
  if (nbd_can_zero(handle()) == 1) {
    const std::uint32_t flags =
        (io.no_hole ? LIBNBD_CMD_FLAG_NO_HOLE : 0) | (io.fast_only ? LIBNBD_CMD_FLAG_FAST_ZERO : 0);
    const std::uint64_t range = std::min(rest, kMaxCommandRange);
    return issued(nbd_aio_zero(handle(), range, offset, completion, flags), range);
  }
  static const Region zeroes(kMaxZeroPayload);
  const std::uint64_t payload = std::min({rest, max_transfer_, kMaxZeroPayload});
  return issued(nbd_aio_pwrite(handle(), zeroes.bytes().data(), payload, offset, completion, 0),
                payload);
}

}  // namespace farblk
