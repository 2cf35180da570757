#include "client/remote/remote_disk.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

OpenReply refused_open(int error, std::string reason) {
  return {.error = static_cast<std::uint16_t>(error), .reason = std::move(reason)};
}

std::string_view fix_for_open_error(int error) {
  if (error == ENOENT) return "'farblk list' shows a farblk server's exports";
  if (error == EBUSY) return "unmap it there first, or map it with --read-only or --migration";
  return {};
}

void send_close(BlockClient& client, std::uint32_t device, bool keep_claim = false) {
  const rnbd::NumberMessage message{{keep_claim ? rnbd::kCloseKeepingClaim : rnbd::kClose}, device};
  client.call(wire_bytes(message), 0, [](int, ConstBytes) {});
}

std::optional<std::uint32_t> opened_device(ConstBytes answer, bool from_kernel) {
  if (from_kernel) {
    const auto reply = wire_load<rnbd::OpenReply>(answer);
    return reply ? std::optional<std::uint32_t>(reply->device) : std::nullopt;
  }
  const auto reply = decode<OpenReply>(answer);
  return reply && reply->error == 0 ? std::optional(reply->device) : std::nullopt;
}

}  // namespace

RemoteDisk::RemoteDisk(BlockClient& client, RemoteDiskOptions options)
    : client_(client),
      options_(std::move(options)),
      geometry_{.size = evidence().size,
                .block_size = evidence().block_size,
                .preferred_block_size = std::max<std::uint32_t>(evidence().block_size, kPageSize),
                .read_only = !evidence().writable || options_.mode == AccessMode::read_only},
      io_(client, !evidence().clean,
          [this] { block(Error(ENOTCONN, action(), "the server has closed it", kResumeFix)); }),
      changed_(client.loop(),
               [this] {
                 if (options_.changed) options_.changed();
               }),
      open_again_(client.loop(), [this] { open(); }) {
  if (options_.export_name.size() > kMaxNameSize) {
    throw Error(ENAMETOOLONG, action(), "its name is over 254 bytes");
  }
  client_.join(*this);
  open();
}

std::string RemoteDisk::action() const {
  return fmt::format("cannot {} export '{}'", evidence().opened ? "go on with" : "open",
                     printable(options_.export_name));
}

void RemoteDisk::call(ConstBytes message, std::size_t reply_size, BlockClient::Reply done) {
  client_.call(
      message, reply_size,
      [alive = std::weak_ptr(alive_), done = std::move(done)](int error, ConstBytes reply) {
        if (!alive.expired()) done(error, reply);
      });
}

void RemoteDisk::set_state(State state) {
  state_ = state;
  changed_.schedule();
}

// Opening.

void RemoteDisk::open() {
  if (state_ != State::opening || open_in_flight_ || !client_.has_session()) return;
  open_in_flight_ = true;
  // What its users were told stays true.
  const AccessMode mode = was_open_ && geometry_.read_only ? AccessMode::read_only : options_.mode;
  if (!client_.session().peer().is_farblk) {
    rnbd::Open message{.mode = mode};
    std::ranges::copy(options_.export_name, message.name.begin());
    send_open(wire_bytes(message), sizeof(rnbd::OpenReply), true);
    return;
  }
  const OpenRequest request{.mode = mode,
                            .name = options_.export_name,
                            .owner = evidence().owner,
                            .run = evidence().run,
                            .resumes = must_match_evidence(),
                            .expected = {.disk_id = evidence().disk_id,
                                         .size = evidence().size,
                                         .has_unflushed_writes = io_.has_unflushed_writes(),
                                         .cache_epoch = evidence().cache_epoch,
                                         .was_writable = evidence().writable,
                                         .generation = evidence().generation}};
  send_open(encode(request), kExtensionReplySize, false);
}

void RemoteDisk::send_open(ConstBytes message, std::size_t reply_size, bool to_kernel) {
  client_.call(message, reply_size,
               [this, &client = client_, alive = std::weak_ptr(alive_), to_kernel](
                   int error, ConstBytes reply) {
                 if (!alive.expired()) on_open_answer(error, reply, to_kernel);
                 if (!client.has_session() || (!alive.expired() && state_ == State::open)) return;
                 // The session may live on for other disks, and would hold this one for ever.
                 if (const auto unused = opened_device(reply, to_kernel))
                   send_close(client, *unused);
               });
}

// A disk in use waits as in an outage. Whoever maps a new one would sooner hear the reason.
bool RemoteDisk::try_again_later() {
  constexpr std::chrono::milliseconds kPause{100}, kPatienceAtFirst{2000};
  if (!put_off_since_) put_off_since_ = client_.loop().now();
  if (evidence().opened ? client_.has_waited_too_long(*put_off_since_)
                        : client_.loop().has_passed(kPatienceAtFirst, *put_off_since_)) {
    return false;
  }
  open_again_.start(kPause);
  return true;
}

void RemoteDisk::on_open_answer(int error, ConstBytes bytes, bool from_kernel) {
  open_in_flight_ = false;
  if (state_ != State::opening) return;
  const bool was_interrupted =
      !client_.has_session() || (error != 0 && !client_.session().is_connected());
  if (was_interrupted) {
    // An override is for the disk as it is now, not for whatever comes back later.
    if (overriding_) block(Error(ENOTCONN, action(), "the connection was lost", kResumeFix));
    return;
  }

  RemoteDevice device{.is_kernel = from_kernel};
  OpenReply reply = refused_open(error != 0 ? error : EPROTO, "");
  if (from_kernel && error == EPERM) reply = refused_open(EBUSY, "it is held by another writer");
  if (error == 0)
    reply =
        from_kernel ? read_kernel_reply(bytes, device) : decode<OpenReply>(bytes).value_or(reply);
  if (reply.error == 0 && (!is_plausible(reply.geometry) ||
                           reply.geometry.block_size > client_.session().limits().max_io_size)) {
    reply = refused_open(EPROTO, "the server describes it with impossible sizes");
  }
  if (reply.error == EAGAIN && !overriding_ && try_again_later()) return;
  put_off_since_.reset();
  if (reply.error != 0) {
    block(Error(reply.error, action(), printable(reply.reason),
                evidence().opened ? kResumeFix : fix_for_open_error(reply.error)));
    return;
  }
  // Its users keep the sector size that they were told, so not even the operator can accept this.
  const std::uint32_t told = std::max(evidence().block_size, options_.smallest_request);
  if (evidence().opened && reply.geometry.block_size > told) {
    block(Error(
        ESTALE, action(),
        fmt::format("its sectors have grown from {} to {} bytes, so smaller requests would fail",
                    told, reply.geometry.block_size),
        "export it as before, or with sector-size=, and run 'farblk resume'; or unmap it and map "
        "it again"));
    return;
  }
  device.id = reply.device;
  adopt(reply, device);
}

// A kernel server checks nothing for us, and tells only the size.
OpenReply RemoteDisk::read_kernel_reply(ConstBytes bytes, RemoteDevice& device) {
  const rnbd::OpenReply kernel = wire_load<rnbd::OpenReply>(bytes).value_or(rnbd::OpenReply());
  const std::uint32_t block_size =
      std::max<std::uint32_t>(kernel.logical_block_size, rnbd::kSectorSize);
  const std::uint64_t max_trim = std::uint64_t{kernel.max_discard_sectors} * rnbd::kSectorSize;
  device.max_trim = std::min<std::uint64_t>(max_trim, kMaxRange) / block_size * block_size;
  OpenReply reply{
      .device = kernel.device,
      .geometry = {.size = std::min<std::uint64_t>(kernel.sectors, UINT64_MAX / rnbd::kSectorSize) *
                           rnbd::kSectorSize,
                   .block_size = block_size,
                   .preferred_block_size = std::max<std::uint32_t>(block_size, kPageSize),
                   .read_only = options_.mode == AccessMode::read_only}};
  if (!must_match_evidence()) return reply;

  std::string why;
  if (!evidence().disk_id.empty()) {
    why = "a kernel server has taken the place of farblkd";
  } else if (reply.geometry.size < evidence().size) {
    why = fmt::format("it has shrunk from {} to {} bytes", evidence().size, reply.geometry.size);
  } else if (io_.has_unflushed_writes() && (kernel.cache_policy & rnbd::kCacheIsVolatile) != 0) {
    why = "a kernel server cannot show that it still has the writes that were not flushed";
  } else {
    return reply;
  }
  return refused_open(ESTALE, why);
}

void RemoteDisk::adopt(const OpenReply& reply, const RemoteDevice& device) {
  Evidence fresh = evidence();
  fresh.opened = true;
  fresh.disk_id = reply.disk_id;
  fresh.size = reply.geometry.size;
  fresh.block_size = std::max(reply.geometry.block_size, evidence().opened ? fresh.block_size : 1);
  fresh.writable = !reply.geometry.read_only && options_.mode != AccessMode::read_only;
  fresh.cache_epoch = reply.cache_epoch;
  fresh.generation = reply.generation;
  // Not clean from now on, so that a successor assumes the worst if we crash.
  fresh.clean = !fresh.writable && (overriding_ || !io_.has_unflushed_writes());
  if (const auto error = store(fresh)) {
    block(*error);
    return;
  }
  if (std::exchange(overriding_, false)) io_.forget_unflushed_writes();
  geometry_ = reply.geometry;
  geometry_.block_size = fresh.block_size;
  geometry_.preferred_block_size = std::max(geometry_.preferred_block_size, fresh.block_size);
  geometry_.read_only = !fresh.writable;
  if (std::exchange(was_open_, true)) {
    log::info("export {}: resumed", options_.export_name);
  } else if (geometry_.read_only && options_.mode != AccessMode::read_only) {
    log::warning("export {}: the server offers it read-only", options_.export_name);
  }
  device_ = device;
  problem_.reset();
  set_state(State::open);
  io_.start(device);
  finish_resume(std::nullopt);
}

std::optional<Error> RemoteDisk::store(const Evidence& fresh) {
  try {
    if (fresh != evidence() && options_.store_evidence) options_.store_evidence(fresh);
  } catch (const Error& error) {
    return error;
  }
  options_.evidence = fresh;
  return std::nullopt;
}

void RemoteDisk::block(const Error& problem) {
  problem_ = problem;
  overriding_ = false;
  if (evidence().opened) log::error("{}", problem.what());
  set_state(evidence().opened ? State::blocked : State::rejected);
  io_.refuse();
  finish_resume(problem);
}

void RemoteDisk::resume(std::function<void(const Error*)> done) {
  std::optional<Error> obstacle;
  if (state_ != State::blocked) {
    obstacle.emplace(EALREADY, "nothing to resume",
                     state_ == State::opening ? "the mapping is waiting for its server"
                                              : "the mapping is not blocked");
  } else if (!client_.session().is_connected()) {
    obstacle.emplace(ENOTCONN, action(), "no path is up", "try again when the server is back");
  }
  if (obstacle) {
    client_.loop().post([done = std::move(done), error = *obstacle] { done(&error); });
    return;
  }
  resumed_ = std::move(done);
  overriding_ = true;
  set_state(State::opening);
  open();
}

void RemoteDisk::finish_resume(const std::optional<Error>& error) {
  if (!resumed_) return;
  client_.loop().post(
      [done = std::exchange(resumed_, nullptr), error] { done(error ? &*error : nullptr); });
}

// Following the session.

void RemoteDisk::on_session_lost() {
  if (state_ != State::open) return;
  set_state(State::opening);
  io_.hold();
}

void RemoteDisk::on_stale() {
  open();
  if (state_ != State::open || device_.is_kernel) return;
  size_is_stale_ = true;
  if (!size_query_in_flight_) query_size();
}

void RemoteDisk::query_size() {
  size_is_stale_ = false;
  size_query_in_flight_ = true;
  const rnbd::NumberMessage message{{rnbd::kQuerySize}, device_.id};
  call(wire_bytes(message), sizeof(std::uint64_t), [this](int /*error*/, ConstBytes reply) {
    size_query_in_flight_ = false;
    if (state_ != State::open) return;
    Evidence fresh = evidence();
    if (Decoder(reply)(fresh.size).ok() && fresh.size != geometry_.size) resize(fresh);
    if (size_is_stale_ && state_ == State::open) query_size();
  });
}

void RemoteDisk::resize(const Evidence& fresh) {
  if (fresh.size < geometry_.size || !is_plausible({.size = fresh.size})) {
    // Close it, so that resume() opens it afresh.
    send_close(client_, device_.id, true);
    block(Error(ESTALE, action(),
                fmt::format("its size has gone from {} to {} bytes", geometry_.size, fresh.size),
                kResumeFix));
  } else if (const auto error = store(fresh)) {
    log::error("export {}: keeping its old size: {}", options_.export_name, error->what());
  } else {
    log::info("export {}: it has grown to {} bytes", options_.export_name, fresh.size);
    geometry_.size = fresh.size;
    changed_.schedule();
  }
}

// Closing.

void RemoteDisk::close(bool keep_claim, std::function<void(int)> done) {
  closing_.disk = this;
  closing_.keep_claim = keep_claim;
  closing_.closed = std::move(done);
  closing_.kind = IoKind::flush;
  closing_.done = [](Io& io) { static_cast<Closing&>(io).disk->finish_closing(io.error); };
  if (io_.has_unflushed_writes()) {
    io_.submit(closing_);
    return;
  }
  client_.loop().post([this, alive = std::weak_ptr(alive_)] {
    if (!alive.expired()) finish_closing(0);
  });
}

void RemoteDisk::finish_closing(int flush_error) {
  Evidence fresh = evidence();
  fresh.clean = !io_.has_unflushed_writes();
  if (const auto error = store(fresh)) log::warning("{}", error->what());
  // Posted, so that the caller may destroy the disk and the session from it.
  const auto report = [&loop = client_.loop(), done = std::move(closing_.closed), flush_error] {
    loop.post([done, flush_error] { done(flush_error); });
  };
  const bool is_open_on_server = state_ == State::open;
  abort();
  if (!is_open_on_server) {
    report();
    return;
  }
  const bool keep_claim = closing_.keep_claim && !device_.is_kernel;
  const rnbd::NumberMessage message{{keep_claim ? rnbd::kCloseKeepingClaim : rnbd::kClose},
                                    device_.id};
  // In an outage nobody waits for it, but a session that other disks keep alive will deliver it.
  const bool awaited = client_.session().is_connected();
  call(wire_bytes(message), 0, [report, awaited](int, ConstBytes) {
    if (awaited) report();
  });
  if (!awaited) report();
}

void RemoteDisk::abort() {
  if (state_ != State::closed) set_state(State::closed);
  io_.refuse();
  finish_resume(Error(ESHUTDOWN, action(), "the mapping is closing"));
}

}  // namespace farblk
