#include "storage/rbd/rbd_storage.h"

#include <fmt/format.h>

#include <thread>

#include "core/text.h"
#include "storage/rbd/errand.h"
#include "storage/rbd/images.h"
#include "storage/rbd/rbd_disk.h"
#include "storage/rbd/snapshots.h"
#include "storage/rbd/space_gauge.h"

namespace farblk {
namespace {

constexpr std::size_t kMostThreads = 16;

class RbdStorage final : public ManagedStorage {
 public:
  RbdStorage(const rbd::Address& address, bool read_only) : access_(address) {
    if (!read_only) make_writable();
  }

  const std::string& id() const override { return access_.disk_id(); }
  std::string cache_id() const override { return ""; }
  // Not a snapshot of another image, or deleting ours would delete that.
  bool may_replace(const std::string& earlier_id, const std::string& /*target*/) const override {
    const std::size_t at = id().find('@');
    return at == std::string::npos || earlier_id.starts_with(id().substr(0, at + 1));
  }
  bool has_cache() const override { return false; }
  Geometry geometry() const override { return {.size = access_.size(), .read_only = read_only_}; }
  std::unique_ptr<Disk> open(EventLoop& loop) override {
    return std::make_unique<rbd::RbdDisk>(loop, *this, access_, helpers_);
  }
  Arbiter* arbiter() override { return &access_; }

  void refresh_size() override { access_.show_growth(); }  // The arbiter's calls measure it.
  void accept_size() override { access_.accept_shrink(); }
  void grow(std::uint64_t size, bool /*stays_thick*/) override {
    const std::string action = "cannot resize " + name();
    rbd::run_errand(address(), id(), action, [&](rbd::Connection& connection) {
      if (size < connection.facts.size) throw Error(EINVAL, action, "it can only grow");
      connection.image->grow(size);
    });
    access_.follow_image();
  }
  void make_writable() override {
    if (!address().snapshot.empty()) return;
    if (const auto reader = access_.reader()) rbd::ImageAccess::check_writable(*reader, address());
    read_only_ = false;
  }
  std::string problem(const std::vector<LoopDevice>& /*loops*/) const override {
    return access_.problem();
  }
  std::optional<Space> measure_space() const override {
    const auto reader = access_.reader();
    return reader ? gauge_.measure(*reader) : std::nullopt;
  }
  std::string peek(std::uint64_t offset, std::size_t length) const override {
    const auto reader = access_.reader();
    if (!reader) return {};
    return rbd::calling_ceph("cannot read " + name(),
                             [&] { return reader->image->read(offset, length); });
  }

  std::string snapshot_target(const std::string& snapshot) const override {
    rbd::Address address = this->address();
    return std::exchange(address.snapshot, snapshot).empty() ? address.to_string() : "";
  }

  std::vector<FoundSnapshot> find_snapshots() const override {
    if (!address().snapshot.empty()) return {};
    const auto reader = fresh_reader();
    return rbd::calling_ceph("cannot list the snapshots of " + name(),
                             [&] { return rbd::list_snapshots(*reader); });
  }

  void label_snapshot(const std::string& snapshot, const std::string& label) const override {
    const auto reader = fresh_reader();
    rbd::calling_ceph("cannot label a snapshot of " + name(),
                      [&] { rbd::set_label(*reader, snapshot, label); });
  }

  std::vector<ByteRange> differences_from(const ManagedStorage& other,
                                          ByteRange within) const override {
    const auto* sibling = dynamic_cast<const RbdStorage*>(&other);
    if (sibling == nullptr || sibling->id_of_image() != id_of_image()) return {within};
    return snapshot_id() > sibling->snapshot_id() ? changes_since(*sibling, within)
                                                  : sibling->changes_since(*this, within);
  }

  void roll_back_to(const ManagedStorage& snapshot) override {
    const std::string action = "cannot overwrite " + name();
    const auto& source = dynamic_cast<const RbdStorage&>(snapshot);
    const auto writer = access_.writer();
    if (!writer) throw Error(kNotServedHere, action, "another gateway has taken over");
    source.fresh_reader();  // Its name may be another snapshot's by now.
    rbd::calling_ceph(action, [&] { writer->image->roll_back(source.address().snapshot); });
    access_.follow_image();
  }

  Removal prepare_removal() const override {
    const std::string action = "cannot delete " + name();
    if (!address().snapshot.empty())
      throw Error(EINVAL, action, "it is a snapshot", "leave out --delete");
    for (const FoundSnapshot& found : find_snapshots()) {
      if (found.may_be_ours) continue;
      throw Error(EBUSY, action, "another program has made its snapshot " + printable(found.name),
                  "remove that with 'rbd snap rm'");
    }
    const auto reader = fresh_reader();
    rbd::calling_ceph(action, [&] {
      if (reader->image->has_clones())
        throw Error(EBUSY, action, "it has clones", "delete them, or run 'rbd flatten' on them");
      // A gateway whose last writer has just left ends its term within a second.
      for (int looks = 0; looks < 30 && !reader->image->watchers().empty(); ++looks)
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      for (const std::string& watcher : reader->image->watchers())
        throw Error(EBUSY, action,
                    fmt::format("the Ceph client at {} has it open", printable(watcher)));
    });
    return {address().to_string(), reader->facts.id};
  }

  bool looks_empty() const override {
    const auto reader = fresh_reader();
    return rbd::calling_ceph("cannot read " + name(), [&] {
      return !reader->facts.has_parent && reader->image->snapshots().empty() &&
             reader->image->used_ranges({0, reader->facts.size}).empty();
    });
  }

  const rbd::Address& address() const { return access_.address(); }

 private:
  std::string id_of_image() const { return id().substr(0, id().find('@')); }
  std::uint64_t snapshot_id() const {
    return parse_number(id().substr(id().find('@') + 1)).value_or(0);
  }

  std::vector<ByteRange> changes_since(const RbdStorage& older, ByteRange within) const {
    const auto reader = fresh_reader();
    if (reader->facts.has_custom_striping) return {within};
    // Some releases of librbd give wrong offsets unless the range starts with an object.
    const std::uint64_t begin = round_down(within.offset, reader->facts.object_size);
    const auto changed = rbd::calling_ceph("cannot compare the snapshots of " + name(), [&] {
      return reader->image->changed_ranges(older.address().snapshot, {begin, within.end() - begin});
    });
    std::vector<ByteRange> ranges;
    for (const auto& [offset, length] : changed) {
      const std::vector<ByteRange> parts = without_padding({offset, length}, older);
      ranges.insert(ranges.end(), parts.begin(), parts.end());
    }
    // Ceph gives a wrong answer, and no error, for a snapshot that is being deleted.
    older.fresh_reader();
    fresh_reader();
    return ranges;
  }

  // For a write beyond the end of an object, Ceph names all up to it. For the first write to that
  // of a clone, it names the whole. Such a range gives itself away by a first block that is
  // unchanged.
  std::vector<ByteRange> without_padding(ByteRange range, const RbdStorage& older) const {
    constexpr std::uint64_t kWorthALook = 64 << 10;
    if (range.length <= kWorthALook) return {range};
    std::vector<ByteRange> unequal;
    add_unequal_blocks(*this, older, {round_up(range.offset, kPageSize), kPageSize}, unequal);
    if (!unequal.empty()) return {range};
    add_unequal_blocks(*this, older, range, unequal);
    return unequal;
  }

  std::string name() const { return printable(address().to_string()); }

  std::shared_ptr<rbd::Connection> fresh_reader() const {
    access_.follow_image();
    auto reader = access_.reader();
    if (!reader) throw Error(ENOENT, "cannot reach " + name(), "it has gone");
    return reader;
  }

  mutable rbd::ImageAccess access_;
  mutable rbd::SpaceGauge gauge_;
  std::atomic<bool> read_only_ = true;
  std::shared_ptr<Helpers> helpers_ = std::make_shared<Helpers>(kMostThreads);
};

class RbdSource final : public Source {
 public:
  explicit RbdSource(const std::string& uri) : address_(rbd::Address::parse(uri)) {}

  std::string key() const override { return address_.to_string(); }
  std::string location() const override { return key(); }
  std::shared_ptr<ManagedStorage> open(const StorageOptions& options) const override {
    if (!options.id.empty()) {
      throw Error(EINVAL, "cannot open " + printable(key()),
                  "all its gateways must know it by Ceph's own id", "remove id=");
    }
    return std::make_shared<RbdStorage>(address_, options.read_only);
  }

 private:
  rbd::Address address_;
};

}  // namespace

bool is_rbd_address(const std::string& uri) {
  if (!rbd::Address::is_meant(uri)) return false;
  rbd::Address::parse(uri);
  return true;
}

std::shared_ptr<NewDisk> prepare_in_ceph(DiskRecipe recipe) {
  if (!recipe.snapshot_label.empty()) return rbd::prepare_snapshot(std::move(recipe));
  if (!rbd::Address::parse(recipe.target).snapshot.empty())
    throw Error(EINVAL, "its target names a snapshot", "only an image can be created");
  if (!recipe.origin) return rbd::prepare_image(std::move(recipe), std::nullopt);
  const auto* origin = dynamic_cast<const RbdStorage*>(recipe.origin.get());
  if (origin == nullptr) {
    throw Error(EXDEV, "its origin is not in Ceph", "a clone shares the blocks of its origin",
                "clone it where it is, and then use 'farblk export move'");
  }
  return rbd::prepare_image(std::move(recipe), origin->address());
}

void remove_from_ceph(const std::string& uri, const std::string& made_id,
                      const std::string& disk_id) {
  const auto address = rbd::Address::parse(uri);
  address.snapshot.empty() ? rbd::remove_image(address, made_id)
                           : rbd::remove_snapshot(uri, made_id, disk_id);
}

std::shared_ptr<Source> find_rbd_image(const std::string& uri) {
  return std::make_shared<RbdSource>(uri);
}

}  // namespace farblk
