#include "storage/rbd/rbd_storage.h"

#include <fmt/format.h>

#include "core/text.h"
#include "storage/rbd/errand.h"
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
  void grow(std::uint64_t size) override {
    const std::string action = "cannot resize " + name();
    rbd::run_errand(access_.address(), id(), action, [&](rbd::Connection& connection) {
      if (size < connection.facts.size) throw Error(EINVAL, action, "it can only grow");
      connection.image->grow(size);
    });
    access_.follow_image();
  }
  void make_writable() override {
    if (!access_.address().snapshot.empty()) return;
    if (const auto reader = access_.reader())
      rbd::ImageAccess::check_writable(*reader, access_.address());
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
    rbd::Address address = access_.address();
    return std::exchange(address.snapshot, snapshot).empty() ? address.to_string() : "";
  }

  std::vector<FoundSnapshot> find_snapshots() const override {
    if (!access_.address().snapshot.empty()) return {};
    const auto reader = fresh_reader();
    return rbd::calling_ceph("cannot list the snapshots of " + name(),
                             [&] { return rbd::list_snapshots(*reader); });
  }

  void label_snapshot(const std::string& snapshot, const std::string& label) const override {
    const auto reader = fresh_reader();
    rbd::calling_ceph("cannot label a snapshot of " + name(),
                      [&] { rbd::set_label(*reader, snapshot, label); });
  }

 private:
  std::string name() const { return printable(access_.address().to_string()); }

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

std::shared_ptr<Source> find_rbd_image(const std::string& uri) {
  return std::make_shared<RbdSource>(uri);
}

}  // namespace farblk
