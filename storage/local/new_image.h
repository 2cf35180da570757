// Making and deleting image files. See Storages.
#pragma once

#include "storage/storages.h"

namespace farblk {

std::shared_ptr<NewDisk> prepare_image(DiskRecipe recipe);
bool is_image(const std::string& path, const std::string& inode);
void delete_image(const std::string& path, const std::string& inode);

// Throws for a path in a folder that a unit has for itself, as with PrivateTmp=.
void refuse_private_folder(const std::string& path);

}  // namespace farblk
