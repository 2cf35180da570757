// The snapshots of an image are read-only files beside it, named IMAGE@NAME. Each has its label in
// an extended attribute. Every call may block, and throws.
#pragma once

#include "storage/managed_storage.h"

namespace farblk {

std::vector<FoundSnapshot> find_snapshot_files(const std::string& image_path);
// Also makes the file read-only. On a filesystem without such attributes, it does only that.
void label_snapshot_file(const std::string& path, const std::string& label);

}  // namespace farblk
