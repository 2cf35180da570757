// An image of Ceph's RBD as storage. Several daemons may offer it.
#pragma once

#include "storage/storages.h"

namespace farblk {

bool is_rbd_address(const std::string& uri);  // Throws if it is one, but malformed.
std::shared_ptr<Source> find_rbd_image(const std::string& uri);
// See Storages.
std::shared_ptr<NewDisk> prepare_in_ceph(DiskRecipe recipe);
void remove_from_ceph(const std::string& uri, const std::string& made_id,
                      const std::string& disk_id);

}  // namespace farblk
