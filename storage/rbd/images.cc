#include "storage/rbd/images.h"

#include <fmt/format.h>

#include "core/system.h"
#include "core/text.h"
#include "storage/rbd/errand.h"
#include "storage/rbd/shared_object.h"
#include "storage/rbd/snapshots.h"

namespace farblk::rbd {
namespace {

// Ceph makes it under its name at once, so there is nothing left to publish.
class NewRbdImage final : public NewDisk {
 public:
  NewRbdImage(DiskRecipe recipe, std::optional<Address> origin)
      : recipe_(std::move(recipe)), origin_(std::move(origin)) {}

  void begin() override {
    client_ = connect(address_, action());
    if (calling_ceph(action(), [&] { return client_->version_of("rbd_id." + address_.image); }))
      throw Error(EEXIST, action(), "an image has that name already",
                  "nothing is ever overwritten");
  }

  void copy_origin() override {
    Address parent = origin_.value_or(Address());
    if (const std::uint64_t least = recipe_.origin->geometry().size;
        recipe_.size.value_or(least) < least) {
      throw Error(EINVAL, action(), fmt::format("its origin has {} bytes, which do not fit", least),
                  "leave out --size, or give a larger one");
    }
    const std::string& origin_id = recipe_.origin->id();
    run_errand(parent, origin_id.substr(0, origin_id.find('@')), action(), [&](Connection& origin) {
      if (origin.client->cluster_id() != client_->cluster_id())
        throw Error(EXDEV, action(), "it is in another cluster than its origin");
      if (!parent.snapshot.empty()) return clone(parent);
      // Ceph keeps this snapshot out of sight, for as long as the clone needs it.
      parent.snapshot = "farblk-clone-" + to_hex(random_uuid());
      origin.image->create_snapshot(parent.snapshot);
      const std::uint64_t snapshot = origin.image->snapshot_id(parent.snapshot);
      try {
        clone(parent);
      } catch (const std::system_error&) {
        origin.image->remove_snapshot(snapshot);
        throw;
      }
      origin.image->remove_snapshot(snapshot);
    });
  }

  std::string finish() override {
    calling_ceph(action(), [&] {
      if (!origin_) {
        client_->create_image(address_.image, recipe_.size.value_or(0));
        note_id();
      } else if (recipe_.size) {
        client_->open(address_.image, "", true)->grow(*recipe_.size);
      }
    });
    client_.reset();
    return id_;
  }

  void publish() override {}
  void discard() override {
    if (!id_.empty()) remove_image(address_, id_);
  }
  std::optional<Duration> own_pause() const override { return Duration(); }

 private:
  std::string action() const { return "cannot create " + printable(recipe_.target); }

  void clone(const Address& parent) {
    client_->clone_image({parent.pool, parent.name_space, parent.image, parent.snapshot},
                         address_.image);
    note_id();
  }

  void note_id() { id_ = client_->open(address_.image, "", false)->facts().id; }

  DiskRecipe recipe_;
  std::optional<Address> origin_;
  Address address_ = Address::parse(recipe_.target);
  std::shared_ptr<Client> client_;
  std::string id_;
};

}  // namespace

std::shared_ptr<NewDisk> prepare_image(DiskRecipe recipe, std::optional<Address> origin) {
  if (recipe.preallocate)
    throw Error(EOPNOTSUPP, "only a file can be preallocated", "an RBD image is always thin");
  return std::make_shared<NewRbdImage>(std::move(recipe), std::move(origin));
}

void remove_image(const Address& address, const std::string& image_id) {
  const std::string action = "Ceph cannot remove the image " + printable(address.to_string());
  const auto client = connect(address, action);
  calling_ceph(action, [&] {
    if (!client->version_of("rbd_id." + address.image) ||
        client->open(address.image, "", false)->facts().id != image_id)
      return;
    client->remove_image(address.image);
    client->remove_object(SharedObject(client, image_id).name());
    client->remove_object(labels_object(image_id));
  });
}

}  // namespace farblk::rbd
