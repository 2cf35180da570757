#include "client/remote/replay.h"

#include <algorithm>

#include "block/room_line.h"

namespace farblk {
namespace {

// Whatever the export's on-full= says: these writes have been answered, so nobody can be told.
bool has_found_no_room(const Io& io, int error) {
  return modifies(io.kind) && (error == kNoRoom || error == ENOSPC || error == EDQUOT);
}

}  // namespace

Replay::Replay(BlockClient& client, BlockClient::Member& member, QueueAccount& account,
               Events events)
    : log_(account.ledger().copies()),
      events_(std::move(events)),
      buffers_(log_.capacity() != 0 ? client.session().allocate(kDepth * kBufferSize) : Buffer()),
      send_again_(client.loop(), [this] { send_again(); }),
      io_(client, member, account, 0,
          {.device_closed = events_.interrupted,
           .outage_expired = [] {},
           .disk_failed =
               [this](const Io& io, int error) {
                 if (is_running_ && !has_found_no_room(io, error)) events_.failed(error);
               }}) {
  for (Request& request : requests_) {
    request.replay = this;
    request.done = [](Io& io) {
      auto& ended = static_cast<Request&>(io);
      ended.replay->on_done(ended);
    };
  }
}

void Replay::start(const RemoteDevice& device) {
  next_device_ = device;
  if (is_idle()) send_all();
}

void Replay::stop() {
  next_device_.reset();
  waits_for_room_ = false;
  while (without_room_.pop_front() != nullptr) {
  }
  if (std::exchange(is_running_, false)) io_.refuse();
}

void Replay::send_all() {
  is_running_ = true;
  bytes_sent_ = 0;
  io_.start(std::exchange(next_device_, std::nullopt).value(), 0);
  for (Request& request : requests_) send_next(request);
  flush_after_last();
}

void Replay::send_next(Request& request) {
  const std::size_t index = &request - requests_.data();
  request.lacks_room = false;
  if (!log_.next_to_replay(request, buffers_.bytes().subspan(index * kBufferSize, kBufferSize)))
    return;
  bytes_sent_ += request.length;
  send(request);
}

void Replay::send(Request& request) {
  ++in_flight_;
  io_.submit(request, TimePoint::max(), RemoteIo::Sender::replay);
}

void Replay::send_again() {
  while (Io* request = without_room_.pop_front()) send(static_cast<Request&>(*request));
}

void Replay::review_room() {
  const bool lacks_room = std::ranges::any_of(requests_, &Request::lacks_room);
  if (std::exchange(waits_for_room_, lacks_room) != lacks_room) events_.room_changed();
}

void Replay::flush_after_last() {
  if (!is_idle() || !without_room_.empty()) return;
  Request& flush = requests_.front();
  flush.kind = IoKind::flush;
  flush.offset = flush.length = 0;
  send(flush);
}

void Replay::on_done(Request& request) {
  --in_flight_;
  const bool was_flush = request.kind == IoKind::flush;
  if (is_running_ && has_found_no_room(request, request.error)) {
    request.lacks_room = true;
    without_room_.push_back(request);
    if (!send_again_.is_running()) send_again_.start(kRoomRecheck);
    review_room();
  } else if (is_running_ && request.error != 0) {
    events_.interrupted();
  } else if (is_running_ && was_flush) {
    events_.finished();
  } else if (is_running_) {
    send_next(request);
    review_room();
    flush_after_last();
  } else if (is_idle() && next_device_) {
    send_all();
  }
  if (is_idle()) events_.idle();
}

}  // namespace farblk
