#pragma once

#include "client/commands/commands.h"
#include "farblk/client.h"

namespace farblk::cli {

// The options that every subcommand takes that connects. `target` holds the defaults.
void add_session_options(Options& options, ClientOptions& target);
// --path and --session, which an agent gets with each mapping instead.
void add_path_options(Options& options, ClientOptions& target);

}  // namespace farblk::cli
