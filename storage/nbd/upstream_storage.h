// Any NBD server as storage.
#pragma once

#include "storage/managed_storage.h"

namespace farblk {

bool is_upstream_address(const std::string& uri);
// Its storage has one connection, since a server may allow no more, or not flush for all. That
// lives on the storage's home loop, and views on other loops go through it.
std::shared_ptr<Source> find_upstream(const std::string& uri);

}  // namespace farblk
