// For a command that talks to a server once and then ends. Both run the loop, and throw.
#pragma once

#include "client/remote/remote_volume.h"
#include "core/loop/system_loop.h"

namespace farblk {

std::vector<ExportListing> fetch_exports(SystemLoop& loop, const ClientOptions& options);

// Unlike a mapping, it gives up on a server that is out of reach.
void await_first_open(SystemLoop& loop, RemoteVolume& volume, const std::string& export_name,
                      const bool& interrupted);

}  // namespace farblk
