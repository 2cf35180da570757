// What both ends keep about a path.
#pragma once

#include "transport/link.h"

namespace farblk {

inline void count_request(PathStats& stats, const LinkRequest& request) {
  const bool is_write = request.direction == Direction::write;
  ++(is_write ? stats.writes : stats.reads);
  (is_write ? stats.write_bytes : stats.read_bytes) += request.header.size() + request.data.size();
  ++stats.in_flight;
}

inline void reset(PathStats& stats) { stats = {.in_flight = stats.in_flight}; }

inline void copy_link_info(const LinkInfo& link, PathInfo& path) {
  path.local_address = link.local_address;
  path.peer.address = link.peer_address;
  path.peer.identity = link.peer_identity;
  path.device = link.device;
  path.device_port = link.device_port;
  path.stats.work_requests = link.work_requests;
  path.stats.doorbells = link.doorbells;
}

}  // namespace farblk
