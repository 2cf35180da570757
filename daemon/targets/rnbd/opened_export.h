#pragma once

#include "daemon/exports/export.h"
#include "protocol/block_access.h"

namespace farblk {

// An export that a session has open.
struct OpenedExport {
  std::shared_ptr<const Export> offer;
  std::string requested_name;
  AccessMode mode = AccessMode::read_only;
  bool client_waits_for_room = false;
  std::uint64_t awaits_flush_under = 0;  // The ticket of a claim that must hear of the next flush.
};

}  // namespace farblk
