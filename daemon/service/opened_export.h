#pragma once

#include "daemon/export.h"
#include "protocol/block_access.h"

namespace farblk {

// An export that a session has open.
struct OpenedExport {
  std::shared_ptr<const Export> offer;
  std::string requested_name;
  AccessMode mode = AccessMode::read_only;
};

}  // namespace farblk
