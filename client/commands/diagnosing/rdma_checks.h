#pragma once

#include "client/commands/diagnosing/findings.h"

namespace farblk::cli {

// This machine's RDMA devices: whether each opens, and its ports' state, MTU, class and GIDs.
void check_rdma(const ReportFinding& report);

}  // namespace farblk::cli
