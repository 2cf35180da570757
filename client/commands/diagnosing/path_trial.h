#pragma once

#include "client/commands/diagnosing/findings.h"
#include "farblk/client.h"

namespace farblk::cli {

// Tries a path to a block server step by step, and stops at the first that fails. It opens no disk.
void try_path(const std::string& uri, ClientOptions options, std::chrono::milliseconds load_time,
              const ReportFinding& report);

}  // namespace farblk::cli
