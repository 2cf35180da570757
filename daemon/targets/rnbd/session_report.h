// The sessions in the attribute tree, where Linux has its own, and in the metrics.
#pragma once

#include "daemon/targets/rnbd/block_session.h"
#include "metrics/sheet.h"
#include "sysfs-like-config/tree.h"

namespace farblk {

struct SessionReport {
  static SessionReport of(const Session& session);  // On its loop, while it is open.

  Session session;
  std::string name;
  Peer peer;
  Limits limits;
  std::vector<PathInfo> paths;
  std::vector<OpenedExport> opened;
};

void list_sessions(tree::Directory& root,
                   const std::function<std::vector<SessionReport>()>& reports);
std::function<void(MetricSheet&)> measure_sessions(std::vector<SessionReport> reports);

}  // namespace farblk
