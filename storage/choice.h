// Which kind of storage serves an export's target.
#pragma once

#include "core/net/uri.h"
#include "storage/managed_storage.h"

namespace farblk {

bool has_storage_for_address(const std::string& target);  // Throws if it is malformed.
// May block, and throws.
std::shared_ptr<Source> find_source(const std::string& target);

}  // namespace farblk
