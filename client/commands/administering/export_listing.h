// What 'farblk export' and 'farblk snapshot' share: how they name and describe what the daemon has.
#pragma once

#include "client/commands/administering/daemon_link.h"
#include "client/commands/json.h"
#include "client/commands/table.h"

namespace farblk::cli {

// The daemon has another working directory, and will have after a restart.
std::string absolute_target(const std::string& target);

std::string size_cell(const Folder& one, std::string_view attribute = "size_bytes");
std::string problem_line(const Folder& one);
// NQNs are too long for a column, so they get a table of their own if the daemon serves NVMe.
void add_nqn(Table& nqns, const Folder& one);
std::string text_below(const Table& table);
Record record_of_export(const Folder& one);
Record record_of_snapshot(const Folder& one);
// For the outcome of a command: the export or the snapshot as it is now, if it is there.
Record describe(DaemonLink& daemon, const std::string& name);

// Returns false if there was nothing to remove, which without `may_be_missing` is an error.
bool remove_by(DaemonLink& daemon, std::string_view action, const std::vector<std::string>& words,
               const std::string& name, bool may_be_missing);

}  // namespace farblk::cli
