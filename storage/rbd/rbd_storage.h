// An image of Ceph's RBD as storage. Several daemons may offer it.
#pragma once

#include "storage/managed_storage.h"

namespace farblk {

bool is_rbd_address(const std::string& uri);  // Throws if it is one, but malformed.
std::shared_ptr<Source> find_rbd_image(const std::string& uri);

}  // namespace farblk
