#include "storage/rbd/module/ceph_image.h"

#include <array>
#include <span>

namespace farblk::rbd {
namespace {

int ignore_progress(std::uint64_t /*done*/, std::uint64_t /*total*/, void* /*context*/) {
  return 0;
}

class CephImage final : public Image {
 public:
  explicit CephImage(rbd_image_t image) : image_(image, rbd_close) {}

  Facts facts() override {
    std::array<char, 256> id{};
    rbd_image_info_t info{};
    std::uint64_t features = 0;
    std::uint64_t flags = 0;
    std::uint64_t stripes = 0;
    checked(rbd_get_id(image(), id.data(), id.size()));
    checked(rbd_stat(image(), &info, sizeof info));
    checked(rbd_get_features(image(), &features));
    checked(rbd_get_flags(image(), &flags));
    checked(rbd_get_stripe_count(image(), &stripes));
    std::uint64_t stripe_unit = 0;
    checked(rbd_get_stripe_unit(image(), &stripe_unit));
    std::uint64_t from_parent = 0;
    checked(rbd_get_overlap(image(), &from_parent));
    // Some releases of librbd give wrong offsets for a clone, or with custom striping.
    const bool is_plain = stripes == 1 && from_parent == 0;
    const bool has_fast_diff =
        (features & RBD_FEATURE_FAST_DIFF) != 0 && (flags & RBD_FLAG_FAST_DIFF_INVALID) == 0;
    return {.id = id.data(),
            .size = info.size,
            .object_size = info.obj_size,
            .stripe_unit = stripe_unit,
            .data_pool = rbd_get_data_pool_id(image()),
            .has_lock = (features & RBD_FEATURE_EXCLUSIVE_LOCK) != 0,
            .has_journal = (features & RBD_FEATURE_JOURNALING) != 0,
            .has_fast_diff = has_fast_diff,
            .has_parent = from_parent != 0,
            .has_custom_striping = stripes != 1,
            .knows_its_holes = is_plain && has_fast_diff};
  }

  std::uint64_t size() override {
    std::uint64_t bytes = 0;
    checked(rbd_get_size(image(), &bytes));
    return bytes;
  }

  Values settings() override {
    std::vector<rbd_config_option_t> options(1024);
    int count = static_cast<int>(options.size());
    checked(rbd_config_image_list(image(), options.data(), &count));
    Values values;
    for (const auto& option : std::span(options).first(count)) values[option.name] = option.value;
    rbd_config_image_list_cleanup(options.data(), count);
    return values;
  }

  void submit(Transfer& transfer) noexcept override {
    const auto on_complete = [](rbd_completion_t completion, void* context) {
      const std::int64_t result = rbd_aio_get_return_value(completion);
      rbd_aio_release(completion);
      auto& ended = *static_cast<Transfer*>(context);
      ended.ended(ended, result);
    };
    rbd_completion_t completion = nullptr;
    int result = rbd_aio_create_completion(&transfer, on_complete, &completion);
    if (result >= 0) result = start(transfer, completion);
    if (result >= 0) return;
    if (completion != nullptr) rbd_aio_release(completion);
    transfer.ended(transfer, result);
  }

  std::string read(std::uint64_t offset, std::size_t length) override {
    std::string data(length, '\0');
    data.resize(checked(static_cast<int>(rbd_read(image(), offset, length, data.data()))));
    return data;
  }

  std::vector<Range> used_ranges(Range within) override {
    std::vector<Range> ranges;
    const auto note = [](std::uint64_t offset, std::size_t length, int exists, void* found) {
      if (exists != 0) static_cast<std::vector<Range>*>(found)->push_back({offset, length});
      return 0;
    };
    checked(rbd_diff_iterate2(image(), nullptr, within.offset, within.length, 0, 1, note, &ranges));
    return ranges;
  }

  // Not by whole objects, which would be quicker but 4 MiB for each small write.
  std::vector<Range> changed_ranges(const std::string& since, Range within) override {
    std::vector<Range> ranges;
    const auto note = [](std::uint64_t offset, std::size_t length, int /*exists*/, void* found) {
      static_cast<std::vector<Range>*>(found)->push_back({offset, length});
      return 0;
    };
    checked(rbd_diff_iterate2(image(), since.c_str(), within.offset, within.length, 0, 0, note,
                              &ranges));
    return ranges;
  }

  bool has_clones() override {
    std::size_t room = 0;
    const int result = rbd_list_descendants(image(), nullptr, &room);
    return result == -ERANGE || checked(result) != 0;
  }

  std::vector<std::string> watchers() override {
    std::vector<rbd_image_watcher_t> found(1024);
    std::size_t count = found.size();
    checked(rbd_watchers_list(image(), found.data(), &count));
    std::vector<std::string> addresses;
    for (const auto& watcher : std::span(found).first(count)) addresses.emplace_back(watcher.addr);
    rbd_watchers_list_cleanup(found.data(), count);
    return addresses;
  }

  void take_lock() override { checked(rbd_lock_acquire(image(), RBD_LOCK_MODE_EXCLUSIVE)); }
  void release_lock() override { checked(rbd_lock_release(image())); }

  void grow(std::uint64_t size) override {
    checked(rbd_resize2(image(), size, false, ignore_progress, nullptr));
  }
  std::vector<Snapshot> snapshots() override {
    std::vector<rbd_snap_info_t> found;
    int count = -ERANGE;
    for (int room = 16; count == -ERANGE;) {
      found.resize(room);
      count = rbd_snap_list(image(), found.data(), &room);
    }
    std::vector<Snapshot> all;
    for (const rbd_snap_info_t& one : std::span(found).first(checked(count))) {
      // One that has been deleted stays in the list for as long as it has clones.
      rbd_snap_namespace_type_t kind{};
      if (rbd_snap_get_namespace_type(image(), one.id, &kind) == 0 &&
          kind == RBD_SNAP_NAMESPACE_TYPE_TRASH)
        continue;
      timespec time{};
      rbd_snap_get_timestamp(image(), one.id, &time);
      all.push_back({one.id, time, one.name});
    }
    rbd_snap_list_end(found.data());
    return all;
  }

  void create_snapshot(const std::string& name) override {
    // Otherwise it would wait for every watcher, also for a gateway that has just died.
    checked(rbd_snap_create2(image(), name.c_str(), RBD_SNAP_CREATE_SKIP_QUIESCE, ignore_progress,
                             nullptr));
  }
  std::uint64_t snapshot_id(const std::string& name) override {
    std::uint64_t id = 0;
    checked(rbd_snap_get_id(image(), name.c_str(), &id));
    return id;
  }
  void remove_snapshot(std::uint64_t id) override { checked(rbd_snap_remove_by_id(image(), id)); }

  void roll_back(const std::string& snapshot) override {
    checked(rbd_snap_rollback(image(), snapshot.c_str()));
  }

 private:
  rbd_image_t image() const { return image_.get(); }

  int start(const Transfer& transfer, rbd_completion_t completion) const {
    const auto [offset, length] = transfer.range;
    const int parts = static_cast<int>(transfer.data.size());
    switch (transfer.kind) {
      case Transfer::Kind::read:
        return rbd_aio_readv(image(), transfer.data.data(), parts, offset, completion);
      case Transfer::Kind::write:
        return rbd_aio_writev(image(), transfer.data.data(), parts, offset, completion);
      case Transfer::Kind::discard:
        return rbd_aio_discard(image(), offset, length, completion);
      case Transfer::Kind::zero:
        return rbd_aio_write_zeroes(image(), offset, length, completion, 0, 0);
      case Transfer::Kind::zero_in_full:
        break;
    }
    return rbd_aio_write_zeroes(image(), offset, length, completion,
                                RBD_WRITE_ZEROES_FLAG_THICK_PROVISION, 0);
  }

  std::unique_ptr<void, decltype(&rbd_close)> image_;
};

}  // namespace

std::unique_ptr<Image> open_image(rados_ioctx_t pool, const std::string& name,
                                  const std::string& snapshot, bool writable) {
  rbd_image_t image = nullptr;
  const auto open = writable ? rbd_open : rbd_open_read_only;
  checked(open(pool, name.c_str(), &image, snapshot.empty() ? nullptr : snapshot.c_str()));
  return std::make_unique<CephImage>(image);
}

}  // namespace farblk::rbd
