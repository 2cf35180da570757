// Reaches a running program's attribute tree. Every call blocks, and throws an Error on failure:
// the program's own, or ECONNREFUSED if nothing listens.
#pragma once

#include "core/fd.h"
#include "sysfs-like-config/tree.h"

namespace farblk {

// As tree::read. Gives up on a program that is silent for ten seconds.
std::vector<tree::Entry> read_tree(const std::string& socket_path, std::string_view path,
                                   int depth = tree::kWholeTree);
// Waits for as long as the write takes, and prints what it has made the program warn about. A
// leased action lasts while the result is open.
Fd write_attribute(const std::string& socket_path, std::string_view path, std::string_view text);

}  // namespace farblk
