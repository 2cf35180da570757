// Making and deleting RBD images. Every call but prepare_image() may block, and all throw.
#pragma once

#include "storage/rbd/address.h"
#include "storage/storages.h"

namespace farblk::rbd {

// `origin` is the address of the recipe's origin, if it has one.
std::shared_ptr<NewDisk> prepare_image(DiskRecipe recipe, std::optional<Address> origin);
void remove_image(const Address& address, const std::string& image_id);  // If it is still that one.

}  // namespace farblk::rbd
