// Any NBD server as storage.
#pragma once

#include "storage/managed_storage.h"

namespace farblk {

// Connects, or throws. There is one connection, since a server may allow no more, or not flush for
// all. It lives on `home`, a UringLoop that outlives it; views on other loops go through that one.
std::shared_ptr<ManagedStorage> open_upstream(EventLoop& home, const std::string& uri,
                                              const std::string& id, Duration outage_limit);
// For a check of the settings: it has the id, but no connection and no views.
std::shared_ptr<ManagedStorage> rehearse_upstream(const std::string& uri, const std::string& id);
// Equal for the spellings of one address.
std::string upstream_key(const std::string& uri);

}  // namespace farblk
