// Serves exports to sessions: RNBD and our extensions to it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "daemon/targets/rnbd/queue_group.h"
#include "daemon/volume/standstill.h"
#include "farblk/server.h"

namespace farblk {

class BlockSession;

class BlockService final : public Service {
 public:
  // Exports are looked up on `control`, the loop that also owns their claims.
  BlockService(EventLoop& control, ExportCatalog& catalog)
      : control_(control), catalog_(catalog), standstills_(control) {}

  // Any thread. A session is then used on its own loop, as are the five calls below.
  std::vector<Session> sessions() const;
  static std::vector<OpenedExport> opened_by(const Session& session);
  // Its further I/O on that export fails.
  static void force_close(const Session& session, const Export& offer);
  // Closes what the catalog no longer allows.
  static void recheck_access(const Session& session);
  // If this daemon can reach none of its disks, its client is better off with another gateway.
  static void end_if_cut_off(const Session& session);
  // Tells the client to read the sizes of its disks again.
  static void announce_resize(const Session& session);

  std::optional<Refusal> connected(Session& session) override;
  std::optional<Refusal> path_joining(Session& session, const Peer& peer) override;
  void disconnecting(Session& session) override;
  void disconnected(Session& session) override;
  int data_received(Session& session, Request request) override;
  int write_requested(Session& session, Request request) override;

 private:
  EventLoop& control_;
  ExportCatalog& catalog_;
  Standstills standstills_;
  QueueGroups groups_;
  mutable std::mutex mutex_;
  std::vector<Session> sessions_;
};

}  // namespace farblk
