// An export of a server, as a disk that is safe to keep data on. It owns all that this takes: the
// sessions, the queues, the evidence and the replay. A mapping only adds a front-end.
#pragma once

#include "client/remote/further_queues.h"
#include "client/remote/spare_servers.h"

namespace farblk {

// Belongs to one loop. It must outlive its views.
class RemoteVolume {
 public:
  // Finds the session that the options name, or makes it.
  using Connect = std::function<std::shared_ptr<Uplink>(const ClientOptions&)>;
  // Why an open volume does not serve as it should.
  struct Trouble {
    enum class Kind : std::uint8_t { stalled, failing } kind{};
    TimePoint since;
    std::string problem;
  };

  // Begins to open the export. Without `connect`, the session is its own. Throws if something is
  // wrong that can be seen without the server.
  RemoteVolume(EventLoop& loop, RemoteOptions options, const Connect& connect = {});

  // Starts the threads of the further queues, unless the server is known to take only one. Returns
  // their loops. At most once, and before any of them opens a view. Throws.
  std::vector<EventLoop*> start_queues();
  // A view for one user. It is called on `loop`, which is the volume's own or that of a queue.
  std::unique_ptr<GatedDisk> open(EventLoop& loop);
  // For a sole user that needs no statistics. It gets kNoRoom if `waits_for_room` is set.
  std::shared_ptr<Disk> open_ungated(EventLoop& loop) { return stack_.open_ungated(loop); }

  // The state, the geometry and the evidence are those of the first queue.
  const FirstQueue& first_queue() const { return *first_; }
  FirstQueue& first_queue() { return *first_; }
  const std::shared_ptr<Uplink>& uplink() const { return uplink_; }
  const Gate& gate() const { return stack_.gate(); }
  DiskMeter& meter() const { return *meter_; }
  std::vector<QueueInfo> queues() const;

  bool is_reachable() const;  // A request would get to the server now.
  bool waits_for_room() const;
  Duration oldest_request() const;  // Its age, or zero.
  std::optional<Trouble> trouble() const;
  std::string shortfall() const;  // Of its queues or its spare servers. Empty if there is none.
  const SpareServers* spares() const { return spares_ ? &*spares_ : nullptr; }

  void resume(Done done) { first_->resume(std::move(done)); }

  // The end, in this order. The last three are optional.
  void begin_closing() { spares_.reset(); }
  // Once its views are idle: flushes, stores the evidence as clean and closes the export. With
  // `keep_claim`, the server holds the disk for a successor through the grace period.
  void close(bool keep_claim, std::function<void(int error)> done);
  void give_up();  // Its unflushed writes are about to be reported as lost.
  void settle_evidence(bool is_kept, Done done);  // `done` may run inside the call.
  void drop_requests();  // Fails those that are still out. That takes closing the session.

 private:
  std::shared_ptr<Uplink> connect_uplink(const Connect& connect);
  Stack::Setup stack_setup();
  void review();
  void review_queues();

  EventLoop& loop_;
  RemoteOptions options_;
  Task review_;
  std::shared_ptr<Uplink> uplink_;
  std::shared_ptr<DiskMeter> meter_ = std::make_shared<DiskMeter>();
  std::shared_ptr<FirstQueue> first_;
  Stack stack_;
  std::optional<FurtherQueues> further_;  // Empty with one queue.
  bool has_started_queues_ = false;
  std::string queue_problem_;
  std::optional<SpareServers> spares_;  // Empty once it is closing.
  Uplink::Watcher watcher_;
};

}  // namespace farblk
