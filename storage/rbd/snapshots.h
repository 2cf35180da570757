// The snapshots of an RBD image. Ours have a label, which all gateways of the image can read.
// Every call but prepare_snapshot() may block, and all throw.
#pragma once

#include "storage/rbd/connection.h"
#include "storage/storages.h"

namespace farblk::rbd {

std::shared_ptr<NewDisk> prepare_snapshot(DiskRecipe recipe);
void remove_snapshot(const std::string& target, const std::string& snapshot_id,
                     const std::string& disk_id);

std::string labels_object(const std::string& image_id);

// These two throw what the library does.
std::vector<FoundSnapshot> list_snapshots(const Connection& connection);
void set_label(const Connection& connection, const std::string& name, const std::string& label);

}  // namespace farblk::rbd
