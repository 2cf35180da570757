#pragma once

#include "block/stack.h"
#include "client/remote/evidence_keeper.h"
#include "client/remote/replay_log.h"
#include "client/remote/replay_options.h"
#include "farblk/client.h"

namespace farblk {

// The thread of a further queue. It has stopped when stop() returns.
class QueueThread {
 public:
  virtual ~QueueThread() = default;
  virtual EventLoop& loop() = 0;
  virtual void stop() = 0;
};

struct RemoteOptions {
  std::string name;  // For the log, and for the names of its sessions.
  std::string export_name;
  AccessMode mode = AccessMode::read_write;
  ClientOptions session;
  std::uint32_t smallest_request = 1;  // That its users make, whatever the disk would allow.
  std::size_t queues = 1;
  ReplayOptions replay;
  Duration slow_request{};
  bool is_patient = false;  // Even its first open waits for a server that says to try again.
  // Its users repeat a write that ends with kNoRoom, as a view does. Otherwise the server makes the
  // write wait.
  bool waits_for_room = true;
  std::string baseline_id;  // See OpenRequest.
  // It must have been stored, so that `run` never repeats.
  Evidence evidence;
  std::shared_ptr<EvidenceHome> evidence_home;  // Null if no later run will take over.
  // Called from the loop when the state, the outage or the size may have changed. It must not
  // destroy the volume.
  std::function<void()> changed;

  // The simulation has its own of these two.
  std::function<std::unique_ptr<QueueThread>()> start_thread;
  std::function<std::shared_ptr<Disk>(std::shared_ptr<Disk>, ReplayLog&)> replay_filter;
};

}  // namespace farblk
