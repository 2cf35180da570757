#pragma once

#include <string>

namespace farblk {

// Names the filesystem of an open file, and within btrfs or ZFS its subvolume or dataset, across
// remounts and reboots. Empty for the kinds that have no such name or do not keep their inode
// numbers, such as FUSE, NFS, FAT and overlays. A copy of the whole device has the same name.
std::string filesystem_id(int file);
std::string btrfs_uuid(int file);  // With its dashes. Empty in any other filesystem.

}  // namespace farblk
