#include "storage/rbd/rbd_storage.h"

#include <fmt/format.h>

#include "core/text.h"
#include "storage/rbd/errand.h"
#include "storage/rbd/rbd_disk.h"
#include "storage/rbd/space_gauge.h"

namespace farblk {
namespace {

constexpr std::size_t kMostThreads = 16;

class RbdStorage final : public ManagedStorage, OwnSnapshots {
 public:
  RbdStorage(const rbd::Address& address, bool read_only) : access_(address) {
    if (!read_only) make_writable();
  }

  const std::string& id() const override { return access_.disk_id(); }
  std::string cache_id() const override { return ""; }
  bool has_cache() const override { return false; }
  Geometry geometry() const override { return {.size = access_.size(), .read_only = read_only_}; }
  std::unique_ptr<Disk> open(EventLoop& loop) override {
    return std::make_unique<rbd::RbdDisk>(loop, *this, access_, helpers_);
  }
  Arbiter* arbiter() override { return &access_; }
  const OwnSnapshots* own_snapshots() const override { return this; }

  void refresh_size() override { access_.show_growth(); }  // The arbiter's calls measure it.
  void accept_size() override { access_.accept_shrink(); }
  void grow(std::uint64_t size) override {
    const std::string action = "cannot resize " + name();
    with_image(action, [&](rbd::Connection& connection) {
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

 private:
  std::string name() const { return printable(access_.address().to_string()); }

  // With a client of its own. librbd hands such work to whoever has the lock, so any gateway can
  // ask for it.
  void with_image(const std::string& action,
                  const std::function<void(rbd::Connection&)>& work) const {
    rbd::Address head = access_.address();
    head.snapshot.clear();
    rbd::Connection connection(head, true);
    if (connection.disk_id != id().substr(0, id().find('@')))
      throw Error(ENOENT, action, "another image has its name now");
    rbd::calling_ceph(action, [&] { rbd::run_errand(connection, [&] { work(connection); }); });
  }

  std::string target_of(const std::string& snapshot) const override {
    rbd::Address address = access_.address();
    address.snapshot = snapshot;
    return address.to_string();
  }

  Taken take(const std::string& snapshot) const override {
    const std::string action = "Ceph cannot make a snapshot of " + name();
    if (!access_.address().snapshot.empty()) throw Error(EINVAL, action, "it is a snapshot itself");
    Taken taken;
    with_image(action, [&](rbd::Connection& connection) {
      const auto began = std::chrono::steady_clock::now();
      try {
        connection.image->create_snapshot(snapshot);
      } catch (const std::system_error& error) {
        if (error.code().value() != EEXIST) throw;
        throw Error(EEXIST, action, "it has one with that name", "see 'rbd snap ls'");
      }
      taken.pause = std::chrono::steady_clock::now() - began;
      taken.id = std::to_string(connection.image->snapshot_id(snapshot));
    });
    return taken;
  }

  void remove(const std::string& snapshot_id) const override {
    const std::string action = "Ceph cannot remove the snapshot of " + name();
    with_image(action, [&](rbd::Connection& connection) {
      try {
        connection.image->remove_snapshot(parse_number(snapshot_id).value_or(UINT64_MAX));
      } catch (const std::system_error& error) {
        if (error.code().value() == EBUSY)
          throw Error(EBUSY, action, "it is protected", "run 'rbd snap unprotect' first");
        if (error.code().value() != ENOENT) throw;
      }
    });
  }

  rbd::ImageAccess access_;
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
