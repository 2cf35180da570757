// Takes a queue's requests through the mapping's first queue, on that one's thread. It costs two
// hand-overs and a copy, since a session can only send from its own buffers.
#pragma once

#include "block/buffer_queue.h"
#include "client/remote/first_queue.h"
#include "core/loop/handover.h"

namespace farblk {

// Belongs to `loop`. Make and destroy it while the first queue's thread stands still.
class Detour {
 public:
  Detour(EventLoop& loop, FirstQueue& first);

  void submit(Io& io, TimePoint deadline);

 private:
  friend Relay<Detour>;
  struct Trip : Relay<Detour> {
    TimePoint deadline;
  };

  // These three run on the first queue's thread.
  void on_arrival(Trip& trip);
  void on_buffer(Trip& trip);
  void on_done(Trip& trip);
  void on_return(Trip& trip);

  FirstQueue& first_;
  Pool<Trip> trips_;
  BufferQueue buffers_;
  Handover<Trip> there_, back_;
};

}  // namespace farblk
