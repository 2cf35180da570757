#include "client/remote/replay.h"

namespace farblk {

Replay::Replay(BlockClient& client, BlockClient::Member& member, QueueAccount& account,
               ReplayStore& store, Events events)
    : store_(store),
      events_(std::move(events)),
      buffers_(store.capacity() != 0 ? client.session().allocate(kDepth * kBufferSize) : Buffer()),
      io_(client, member, account, 0,
          {.device_closed = events_.interrupted,
           .outage_expired = [] {},
           .disk_failed =
               [this](int error) {
                 if (is_running_) events_.failed(error);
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
  if (!store_.next_to_replay(request, buffers_.bytes().subspan(index * kBufferSize, kBufferSize)))
    return;
  ++in_flight_;
  bytes_sent_ += request.length;
  io_.submit(request);
}

void Replay::flush_after_last() {
  if (!is_idle()) return;
  Request& flush = requests_.front();
  flush.kind = IoKind::flush;
  flush.offset = flush.length = 0;
  mark_ = store_.before_flush();
  ++in_flight_;
  io_.submit_own_flush(flush);
}

void Replay::on_done(Request& request) {
  --in_flight_;
  const bool was_flush = request.kind == IoKind::flush;
  if (was_flush && request.error == 0) store_.after_flush(mark_);
  if (is_running_ && request.error != 0) {
    events_.interrupted();
  } else if (is_running_ && was_flush) {
    events_.finished();
  } else if (is_running_) {
    send_next(request);
    flush_after_last();
  } else if (is_idle() && next_device_) {
    send_all();
  }
  if (is_idle()) events_.idle();
}

}  // namespace farblk
