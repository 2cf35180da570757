#include "nbd/transmission.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <map>

#include "core/log.h"
#include "core/net/socket.h"
#include "nbd/reply.h"

namespace farblk::nbd {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kLeastWork = 1024;  // What any request counts as, in bytes read.
constexpr std::size_t kMaxUnsentCopies = 1 << 20;
constexpr std::size_t kMaxExtents = 1024;

constexpr auto kTick = 1s;
constexpr unsigned kTicksUntilTrim = 2;
constexpr unsigned kTicksOfBlockingOthers = 10;  // While sitting on buffers that others wait for.
constexpr unsigned kTicksOfDelayingTheEnd = 5;   // While not reading its last answers.
constexpr auto kHangUpLimit = 2s;
constexpr auto kShutdownLimit = 1s;  // For a client whose requests never pause.
constexpr auto kLingerStep = 5ms;

// Closing a TCP socket that still gets requests resets it, and loses what is not yet delivered.
bool has_undelivered_bytes(int socket) {
  int count = 0;
  return SocketAddress::local_of(socket).family() != AF_UNIX &&
         ioctl(socket, SIOCOUTQ, &count) == 0 && count > 0;
}

}  // namespace

Transmission::Transmission(SystemLoop& loop, Setup setup)
    : setup_(std::move(setup)),
      buffers_(setup_.disk->arena(), *setup_.pool, kBudget, [this] { resume(); }),
      stream_(loop, std::move(setup_.connection), *this),
      settle_(loop, [this] { settle(); }),
      tick_(loop, [this] { on_tick(); }),
      hang_up_limit_(loop, [this] { drop(); }),
      shutdown_limit_(loop, [this] { on_shutdown_limit(); }),
      parking_limit_(loop, [this] { on_parking_limit(); }),
      linger_(loop, [this] { settle(); }) {
  update_pause();
  setup_.disk->on_writable = [this] {
    if (is_reading()) resume();
  };
  stream_.outlast_failures();
}

void Transmission::on_input() {
  if (phase_ == Phase::parking) {
    take_payload();
    return settle_.schedule();
  }
  if (phase_ == Phase::hung_up) {
    if (!input_ended_) return;
    if (!rest_ends_in_goodbye()) return drop();
    says_goodbye_ = true;
    phase_ = Phase::serving;
    hang_up_limit_.cancel();
    update_pause();
  }
  // With answers unsent, only reading them counts. Nor does a retry for a client that has left.
  if (stream_.unsent_bytes() == 0 && !(says_goodbye_ && stalled_)) quiet_ticks_ = 0;
  if (!tick_.is_running()) tick_.start(kTick);
  stalled_ = false;
  Geometry geometry = setup_.disk->geometry();
  geometry.read_only = geometry.read_only || setup_.read_only;

  work_taken_ = 0;
  while (work_taken_ < Stream::kSharePerTurn) {
    if (!is_reading()) return;
    if (!take_payload() || stream_.input().size() < sizeof(RequestHeader)) {
      on_input_exhausted();
      return;
    }
    if (!take_request(geometry)) {
      stalled_ = true;
      return;
    }
  }
  stream_.yield();
}

// Returns whether the next bytes are a request's header.
bool Transmission::take_payload() {
  if (receiving_ == nullptr) return true;
  const std::size_t count = std::min(bytes_to_skip_, stream_.input().size());
  stream_.consume(count);
  bytes_to_skip_ -= count;
  if (bytes_to_skip_ > 0 || stream_.is_receiving()) return false;
  dispatch(*std::exchange(receiving_, nullptr));
  return true;
}

// Returns false, and leaves the request unread, if there is no room for it.
bool Transmission::take_request(const Geometry& geometry) {
  const auto header = from_wire<RequestHeader>(stream_.input());
  if (header.magic != kRequestMagic) {
    expel("it sent something that is not an NBD request");
    return true;
  }
  if (header.is(Command::disconnect)) {
    on_disconnect_request();
    return true;
  }
  if (!has_room(header)) return false;

  Request& request = requests_.take();
  request.error = decode_request(header, geometry, setup_.features, request);
  if (request.error != 0) {
    buffers_.stop_waiting();  // The disk may have shrunk while the request was in line.
  } else if (!attach_buffer(request, (header.flags & kFlagOneExtent) != 0)) {
    requests_.give_back(request);
    return false;
  }
  const std::size_t read_length = request.kind == IoKind::read ? request.buffer.size() : 0;
  work_taken_ += std::max(Stream::share_of_read(read_length), kLeastWork);
  request.mapped = stream_.prefers_mapped() ? &request.in_file : nullptr;
  request.owner = this;
  request.header = header;
  request.number = ++requests_taken_;
  stream_.consume(sizeof header);

  if (!header.is(Command::write)) {
    dispatch(request);
    return true;
  }
  receiving_ = &request;
  if (request.error == 0) {
    stream_.receive(request.buffer);
  } else {
    bytes_to_skip_ = header.length;
  }
  return true;
}

bool Transmission::has_room(const RequestHeader& header) {
  // Writes that wait at the gate must not take the buffers that the connection in it needs, nor
  // requests that wait for a limit those of other exports.
  const std::size_t wanted = buffers_.held() + header.length;
  const bool is_write = header.is(Command::write);
  // Those that wait for room get more, since the reads and trims behind them should get through.
  const bool would_hoard =
      (wanted > ConnectionBuffers::kAllowance &&
       (setup_.disk->is_at_its_limit() || (is_write && !setup_.disk->may_write()))) ||
      (wanted > kBudget / 2 && is_write && setup_.disk->lacks_room());
  const std::uint64_t own_unsent =
      stream_.written_bytes() - std::max(stream_.sent_bytes(), inherited_output_);
  const bool waits = header.is(Command::read) && stream_.should_wait_for_room();
  if (!would_hoard && !waits && requests_.in_use() < kMaxRequests &&
      own_unsent <= buffers_.held() + kMaxUnsentCopies) {
    return true;
  }
  buffers_.stop_waiting();
  return false;
}

bool Transmission::attach_buffer(Request& request, bool one_extent) {
  request.data = nullptr;
  request.extents = {};
  if (moves_data(request.kind)) {
    request.buffer = buffers_.take(request.length);
    request.data = request.buffer.data();
  } else if (request.kind == IoKind::extents) {
    const std::size_t count = one_extent ? 1 : kMaxExtents;
    request.buffer = buffers_.take(count * sizeof(Extent));
    if (request.buffer.empty()) return false;
    request.extents = {reinterpret_cast<Extent*>(request.buffer.data()), count};
    std::uninitialized_value_construct_n(request.extents.data(), count);
  } else {
    return true;
  }
  return !request.buffer.empty();
}

void Transmission::on_input_exhausted() {
  if (input_ended_) {
    drop();
  } else if (shutting_down_ && receiving_ == nullptr && stream_.bytes_waiting() == 0) {
    finish();
  }
}

bool Transmission::rest_ends_in_goodbye() const {
  const ConstBytes rest = stream_.input();
  for (std::size_t at = bytes_to_skip_; fits(at, sizeof(RequestHeader), rest.size());) {
    const auto header = from_wire<RequestHeader>(rest.subspan(at));
    if (header.magic != kRequestMagic) return false;
    if (header.is(Command::disconnect)) return true;
    at += sizeof header + (header.is(Command::write) ? header.length.value() : 0);
  }
  return false;
}

void Transmission::dispatch(Request& request) {
  if (request.error != 0) return answer(request);
  request.done = [](Io& io) {
    auto& ended = static_cast<Request&>(io);
    ended.owner->answer(ended);
  };
  setup_.disk->submit(request);
}

void Transmission::admit_writes() {
  admitted_ = true;
  update_pause();
}

void Transmission::answer(Request& request) {
  if (phase_ == Phase::parking && (request.error == ECANCELED || request.error == ESHUTDOWN)) {
    left_for_successor_.push_back(request);
    return settle_.schedule();
  }
  request.number = 0;
  if (stream_.unsent_bytes() == 0) quiet_ticks_ = 0;  // Until now the wait was the disk's.
  if (stream_.is_open() && write_reply(stream_, setup_.features, request.header.cookie, request)) {
    request.in_file.keeper ? stream_.write_mapped(std::move(request.in_file), request.buffer)
                           : stream_.write_borrowed(request.buffer);
    request.lent_until = stream_.written_bytes();
    sending_.push_back(request);
    if (phase_ == Phase::parking) settle_.schedule();
  } else {
    recycle(request);
  }
}

void Transmission::on_sent() {
  quiet_ticks_ = 0;
  while (!sending_.empty() && sending_.front().lent_until <= stream_.sent_bytes()) {
    recycle(*sending_.pop_front());
  }
  resume();
}

void Transmission::recycle(Request& request) {
  buffers_.give_back(std::exchange(request.buffer, {}));
  request.in_file.keeper.reset();
  requests_.give_back(request);
  resume();
}

void Transmission::resume() {
  if (!is_reading()) {
    settle_.schedule();
  } else if (stalled_) {
    stream_.wake();
  }
}

void Transmission::on_closed(int error) {
  input_ended_ = true;
  if (error != 0 && !says_goodbye_) return drop();
  on_hang_up();
  stream_.wake();
}

void Transmission::on_hang_up() {
  if (!stream_.is_open() || std::exchange(has_hung_up_, true)) return;
  block_other_writers();
  if (phase_ == Phase::parking) return;  // The successor sees it too.
  if (phase_ == Phase::finishing) {
    says_goodbye_ ? settle_.schedule() : drop();
    return;
  }
  phase_ = Phase::hung_up;
  update_pause();
  buffers_.stop_waiting();
  hang_up_limit_.start(kHangUpLimit);
  try {
    stream_.make_room_for_the_rest();
  } catch (const Error& error) {
    expel(error.what());
  }
}

void Transmission::on_disconnect_request() {
  says_goodbye_ = true;
  block_other_writers();
  finish();
}

void Transmission::park() {
  if (phase_ != Phase::serving || has_hung_up_) return setup_.parked({});
  phase_ = Phase::parking;
  parking_limit_.start(kParkingLimit);
  buffers_.stop_waiting();
  setup_.disk->refuse_writes(ECANCELED);
  setup_.disk->cancel_unstarted([](const Io&) { return true; });
  stream_.wake();
}

void Transmission::on_parking_limit() {
  if (receiving_ != nullptr && receiving_->error != 0)
    return expel("it has stalled in the middle of a write that is refused");
  if (setup_.disk->has_writes() && !setup_.can_be_fenced)
    return expel("its disk has not finished its writes in time for the restart");
  finish_parking();
}

void Transmission::finish_parking() {
  std::vector<std::byte> unread = unanswered_requests();
  Connection connection = stream_.release();
  unread.insert(unread.end(), connection.unread.begin(), connection.unread.end());
  connection.unread = std::move(unread);
  setup_.parked(std::move(connection));
  let_go();
}

// As they came, which for the last one may be only in part.
std::vector<std::byte> Transmission::unanswered_requests() const {
  std::map<std::uint64_t, const Request*> in_order;
  for (const auto& request : requests_.all()) {
    if (request->number != 0) in_order[request->number] = request.get();
  }
  std::vector<std::byte> bytes;
  for (const auto& [number, request] : in_order) {
    ConstBytes payload = request->header.is(Command::write) ? request->buffer : ConstBytes();
    if (request == receiving_) payload = payload.first(payload.size() - stream_.bytes_awaited());
    for (const ConstBytes part : {as_wire(request->header), payload})
      bytes.insert(bytes.end(), part.begin(), part.end());
  }
  return bytes;
}

void Transmission::shut_down() {
  if (phase_ == Phase::parking) return;
  shutdown_limit_.start(kShutdownLimit);
  if (!is_reading()) return;
  shutting_down_ = true;
  stream_.wake();
}

// A write that gets no answer can be sent to our successor, and one that gets an error cannot.
void Transmission::on_shutdown_limit() {
  if (setup_.disk->lacks_room()) return drop();
  finish();
  shutdown_limit_.start(kShutdownLimit);
}

void Transmission::finish() {
  if (phase_ != Phase::serving) return;
  phase_ = Phase::finishing;
  buffers_.stop_waiting();
  if (!tick_.is_running()) tick_.start(kTick);
  settle_.schedule();
}

void Transmission::drop() {
  if (!stream_.is_open()) return;
  block_other_writers();  // Before the client can notice.
  stream_.close();
  if (phase_ == Phase::parking) setup_.parked({});
  let_go();
}

void Transmission::let_go() {
  phase_ = Phase::closed;
  parking_limit_.cancel();
  buffers_.stop_waiting();
  if (receiving_ != nullptr) recycle(*std::exchange(receiving_, nullptr));
  setup_.disk->refuse_writes(ECANCELED);
  setup_.disk->cancel_unstarted([](const Io&) { return true; });
  while (Request* request = sending_.pop_front()) recycle(*request);
  while (Request* request = left_for_successor_.pop_front()) recycle(*request);
  settle_.schedule();
}

void Transmission::expel(std::string_view why) {
  log::warning("dropped {}: {}", setup_.label, why);
  drop();
}

void Transmission::block_other_writers() {
  if (!setup_.read_only) setup_.disk->hold_others();
}

void Transmission::settle() {
  if (!setup_.disk->has_writes()) setup_.disk->release_others();
  if (!setup_.disk->is_idle()) return;
  if (phase_ == Phase::finishing && stream_.unsent_bytes() == 0) {
    if (!has_hung_up_ && has_undelivered_bytes(socket())) {
      linger_.start(kLingerStep);
    } else {
      drop();
    }
  } else if (phase_ == Phase::parking) {
    // The payload of a refused write is not kept, so that one has to be read to its end.
    if (receiving_ == nullptr || receiving_->error == 0) finish_parking();
  } else if (phase_ == Phase::closed) {
    phase_ = Phase::ended;
    setup_.ended();
  }
}

// Runs only while the connection is in use, so that an idle one costs nothing.
void Transmission::on_tick() {
  if (!stream_.is_open() || phase_ == Phase::parking) return;
  ++quiet_ticks_;
  const bool waits_for_client = receiving_ != nullptr || stream_.unsent_bytes() > 0;
  if (says_goodbye_ && is_reading() && quiet_ticks_ >= kTicksOfDelayingTheEnd &&
      stream_.unsent_bytes() > 0) {
    stream_.discard_output();  // Its last requests still count, and other writers wait for them.
    tick_.start(kTick);
  } else if (says_goodbye_ && stalled_ && requests_.in_use() == 0 &&
             quiet_ticks_ >= kTicksOfBlockingOthers) {
    // Those who have the buffers may be waiting for this connection to end.
    expel("it has left, and there is no room for its last requests");
  } else if (waits_for_client && quiet_ticks_ >= kTicksOfBlockingOthers &&
             buffers_.are_needed_by_others()) {
    expel("it has stalled while holding buffers that other clients need");
  } else if (phase_ == Phase::finishing && setup_.disk->is_idle() &&
             quiet_ticks_ >= kTicksOfDelayingTheEnd) {
    expel("it does not read its last answers");
  } else if (is_reading() && !stalled_ && requests_.in_use() == 0 &&
             quiet_ticks_ >= kTicksUntilTrim) {
    buffers_.trim();
    stream_.trim();
  } else {
    tick_.start(kTick);
    if (stalled_) stream_.wake();  // The pool may have room again.
  }
}

}  // namespace farblk::nbd
