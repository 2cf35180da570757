#include "storage/storages.h"

#include <algorithm>
#include <array>

#include "core/text.h"
#include "storage/local/local_storage.h"
#include "storage/local/new_image.h"
#include "storage/nbd/upstream_storage.h"
#include "storage/rbd/rbd_storage.h"

namespace farblk {
namespace {

struct StorageKind {
  bool (*serves)(const std::string& address);
  std::shared_ptr<Source> (*find)(const std::string& target);
  // Null if it makes no disks.
  std::shared_ptr<NewDisk> (*prepare)(DiskRecipe recipe);
  void (*remove)(const std::string& target, const std::string& made_id, const std::string& disk_id);
};

// A new kind of storage is one more line here.
constexpr std::array kKindsWithAddresses{
    StorageKind{is_rbd_address, find_rbd_image, prepare_in_ceph, remove_from_ceph},
    StorageKind{is_upstream_address, find_upstream},
};
constexpr StorageKind kLocalKind{nullptr, find_local, prepare_image,
                                 [](auto& path, auto& inode, auto&) { delete_image(path, inode); }};

const StorageKind& kind_for(const std::string& target) {
  if (!is_address(target)) return kLocalKind;
  const auto* found = std::ranges::find_if(
      kKindsWithAddresses, [&](const StorageKind& kind) { return kind.serves(target); });
  return found == kKindsWithAddresses.end() ? kLocalKind : *found;
}

class RealStorages final : public Storages {
  std::shared_ptr<Source> find(const std::string& target) override {
    return kind_for(target).find(target);
  }

  std::shared_ptr<NewDisk> prepare(DiskRecipe recipe) override {
    const StorageKind& kind = kind_for(recipe.target);
    check_can_make(recipe.target);
    return kind.prepare(std::move(recipe));
  }

  // Asking a cluster could hold up a start.
  bool exists(const std::string& target, const std::string& made_id) override {
    return is_address(target) || is_image(target, made_id);
  }

  void remove(const std::string& target, const std::string& made_id,
              const std::string& disk_id) override {
    if (const auto remove_disk = kind_for(target).remove) remove_disk(target, made_id, disk_id);
  }

  void check_can_make(const std::string& target) override {
    if (kind_for(target).prepare != nullptr &&
        (!is_address(target) || has_storage_for_address(target)))
      return;
    throw Error(EINVAL, "cannot put a disk on " + printable(target),
                "only a file, a block device or an RBD image will do");
  }

  void check_lasts(const std::string& target) override {
    if (!is_address(target)) refuse_private_folder(target);
  }
};

}  // namespace

Storages& real_storages() {
  static RealStorages storages;
  return storages;
}

bool has_storage_for_address(const std::string& target) { return &kind_for(target) != &kLocalKind; }

}  // namespace farblk
