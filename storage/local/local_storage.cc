#include "storage/local/local_storage.h"

#include <fcntl.h>

#include <fmt/format.h>

#include <cstdlib>

#include "block/sectors.h"
#include "core/image_file.h"
#include "core/log.h"
#include "core/text.h"
#include "storage/local/cache_id.h"
#include "storage/local/exclusive_open.h"
#include "storage/local/file_extents.h"
#include "storage/local/file_space.h"
#include "storage/local/filesystem_id.h"
#include "storage/local/local_disk.h"
#include "storage/local/loop_users.h"
#include "storage/local/probes.h"
#include "storage/local/snapshot_files.h"
#include "storage/local/write_stamp.h"

namespace farblk {
namespace {

class LocalSource final : public Source {
 public:
  explicit LocalSource(PinnedFile target) : target_(std::move(target)) {}

  std::string key() const override { return target_.key(); }
  std::string location() const override { return target_.path(); }
  std::shared_ptr<ManagedStorage> open(const StorageOptions& options) const override {
    return std::make_shared<LocalStorage>(target_.copy(), options);
  }

 private:
  PinnedFile target_;
};

}  // namespace

std::shared_ptr<Source> local_source(PinnedFile target) {
  return std::make_shared<LocalSource>(std::move(target));
}

std::shared_ptr<Source> find_local(const std::string& path) {
  return local_source(PinnedFile::at(path));
}

LocalStorage::LocalStorage(PinnedFile target, const StorageOptions& options)
    : target_(std::move(target)),
      first_path_(target_.current_path()),
      is_dry_run_(options.is_dry_run),
      in_memory_(is_in_tmpfs(target_)),
      direct_(options.direct && !in_memory_),  // There, the cache is all there is.
      file_(target_.hold_open(open_file(options.read_only, options.patience))),
      ids_(identify_disk(target_, file(), options.id)),
      cache_id_(identify_cache(target_, file())),
      fixed_geometry_(probe_geometry(target_, file(), direct_)),
      size_(target_, file(), fixed_geometry_.block_size),
      read_only_(options.read_only),
      unshared_block_size_(probe_unshared_block_size(target_, file(), fixed_geometry_)),
      settled_size_(size_.known()),
      can_read_without_waiting_(in_memory_ || (!direct_ && has_reads_that_do_not_wait(file()))),
      blocking_file_(file(), probe_traits(target_, fixed_geometry_), size_),
      slow_lane_(blocking_file_) {
  check_size(size_.known());
  if (const std::uint64_t rest = size_.known() % kSectorUnit;
      rest != 0 && options.sector_size == 0) {
    log::warning(
        "the size of {} is not a multiple of 512: NBD clients get all {} bytes, but /dev/nbdX and "
        "Linux's rnbd_client leave out the last {}",
        target_.path(), size_.known(), rest);
  }
}

Fd LocalStorage::open_file(bool read_only, Duration patience) const {
  const int flags = direct_ ? O_DIRECT : 0;
  if (!read_only && target_.device_attribute("ro") == "1") {
    throw Error(EROFS, fmt::format("cannot open {} for writing", printable(target_.path())),
                "the device is read-only", "export it with 'ro'");
  }
  Fd file = read_only     ? open_for_reading(target_, flags)
            : is_dry_run_ ? try_writing(target_, flags)
                          : open_for_writing(target_, flags, patience);
  // Recording the time of a read could make even a cached one wait for the filesystem's journal.
  // Only the file's owner may turn that off, so a refusal is no error.
  fcntl(file.get(), F_SETFL, flags | O_NOATIME);
  return file;
}

Geometry LocalStorage::geometry() const {
  Geometry geometry = fixed_geometry_;
  geometry.size = size_.known();
  geometry.read_only = read_only_.load(std::memory_order_acquire);
  return geometry;
}

std::unique_ptr<Disk> LocalStorage::open(EventLoop& loop) {
  const std::lock_guard lock(lanes_mutex_);
  auto lanes = lanes_[&loop].lock();
  if (!lanes) lanes_[&loop] = lanes = std::make_shared<LoopLanes>(SystemLoop::of(loop), *this);
  return std::make_unique<LocalDisk>(SystemLoop::of(loop), *this, std::move(lanes));
}

void LocalStorage::check_size(std::uint64_t size) const {
  if (size % fixed_geometry_.block_size == 0) return;
  throw Error(
      EINVAL, fmt::format("cannot serve {} with direct I/O", printable(target_.path())),
      fmt::format("a size of {} bytes is not a multiple of {}", size, fixed_geometry_.block_size),
      "leave out 'direct', or round the size up");
}

void LocalStorage::refresh_size() {
  const std::uint64_t size = seen_size_ = size_.measure();
  if (size < settled_size_) settled_size_ = size;
  if (size < size_.known()) return size_.look_for_shrink();
  if (size == size_.known() || has_unsettled_growth()) return;
  check_size(size);
  size_.set(size);
}

// Through a descriptor of its own, so that the volume's next sync still learns of a failure.
void LocalStorage::settle() {
  const std::uint64_t size = size_.measure();
  Fd own = target_.open(O_RDONLY);
  const int error = own && fsync(own.get()) == 0 ? 0 : errno;
  own.reset();
  if (!read_only_ && !is_dry_run_) show_presence(file());
  if (error != 0 && error != EINVAL && error != EROFS)  // With those, there is nothing to sync.
    throw Error(error, "cannot sync the size of " + printable(target_.path()));
  settled_size_ = size;
}

bool LocalStorage::may_replace(const std::string& earlier_id, const std::string& target) const {
  return may_replace_disk(ids_, earlier_id, target != first_path_);
}

std::optional<Space> LocalStorage::measure_space() const {
  return target_.is_device() ? std::nullopt : measure_file(file());
}

std::string LocalStorage::peek(std::uint64_t offset, std::size_t length) const {
  const std::uint64_t block = fixed_geometry_.preferred_block_size;
  const std::uint64_t lead = offset % block;
  const std::size_t size = (lead + length + block - 1) / block * block;
  // Not a Region: mapping and unmapping would stall the other threads that close their disks.
  const std::unique_ptr<char, void (*)(void*)> buffer(
      static_cast<char*>(std::aligned_alloc(block, size)), std::free);
  const ssize_t count =
      buffer ? pread(file(), buffer.get(), size, static_cast<off_t>(offset - lead)) : -1;
  if (count < 0) throw Error(errno, "cannot read " + printable(target_.path()));
  const std::string_view data(buffer.get(), count);
  return std::string(data.substr(std::min<std::size_t>(lead, count), length));
}

ManagedStorage::WriteStamp LocalStorage::write_stamp() const {
  if (target_.is_device()) return {cache_id_, stamp_of_device(target_.status().st_rdev)};
  return {ids_.derived, stamp_of_file(target_.pinned_path())};
}

// A network's filesystem may set the time only when it sends the data.
std::string LocalStorage::prompt_write_stamp() const {
  if (target_.is_device() || filesystem_id(file()).empty()) return {};
  return stamp_of_file(target_.pinned_path());
}

std::optional<ManagedStorage::ImageFile> LocalStorage::image_file() const {
  return target_.is_device() ? std::nullopt : std::optional(ImageFile{first_path_, file_});
}

std::string LocalStorage::snapshot_target(const std::string& name) const {
  return target_.is_device() ? "" : first_path_ + "@" + name;
}

std::vector<FoundSnapshot> LocalStorage::find_snapshots() const {
  return target_.is_device() ? std::vector<FoundSnapshot>() : find_snapshot_files(first_path_);
}

void LocalStorage::label_snapshot(const std::string& name, const std::string& label) const {
  label_snapshot_file(snapshot_target(name), label);
}

std::vector<ByteRange> LocalStorage::differences_from(const ManagedStorage& other,
                                                      ByteRange within) const {
  const auto other_file = other.image_file();
  if (!image_file() || !other_file) return {within};
  auto [different, undecided] = compare_extents(other_file->descriptor, file(), within);
  std::vector<ByteRange> unequal;
  for (const ByteRange range : undecided) add_unequal_blocks(*this, other, range, unequal);
  different.insert(different.end(), unequal.begin(), unequal.end());
  return different;
}

// In place, so that the image keeps its id, its owner and its other names.
void LocalStorage::roll_back_to(const ManagedStorage& snapshot) {
  const std::string action = "cannot overwrite " + printable(target_.path());
  if (ftruncate(file(), static_cast<off_t>(snapshot.geometry().size)) != 0)
    throw Error(errno, action);
  if (const int error = clone_file(snapshot.image_file().value_or(ImageFile()).descriptor, file()))
    throw Error(error, action);
  if (fsync(file()) != 0) throw Error(errno, action);
  settle();
}

void LocalStorage::refuse_if_used_otherwise() const {
  if (const std::string user = describe_user_of_file(first_path_, file()); !user.empty())
    throw Error(EBUSY, "cannot delete " + printable(target_.path()), user, "end that use first");
}

ManagedStorage::Removal LocalStorage::prepare_removal() const {
  const std::string action = "cannot delete " + printable(target_.path());
  if (target_.is_device())
    throw Error(ENOTBLK, action, "it is a block device", "leave out --delete");
  if (const std::string how = how_it_has_vanished(); !how.empty())
    throw Error(ESTALE, action, "it has been deleted, moved or replaced", "leave out --delete");
  refuse_if_used_otherwise();
  if (struct stat status{}; fstat(file(), &status) == 0 && status.st_nlink > 1)
    throw Error(EBUSY, action, "it has other names, by hard links", "leave out --delete");
  std::string inode = inode_id(target_.pinned_path());
  if (inode.empty())
    throw Error(EOPNOTSUPP, action, "its filesystem cannot tell it from a successor", "use 'rm'");
  return {first_path_, std::move(inode)};
}

// Filesystems, partition tables, LVM and RAID all leave a mark at one end of a device.
bool LocalStorage::looks_empty() const {
  if (!target_.is_device()) return !next_data(file(), 0);
  constexpr std::uint64_t kEnd = 1 << 20;
  const std::uint64_t last = round_down(size_.known() - std::min(kEnd, size_.known()), kPageSize);
  return is_all_zero(bytes_of(peek(0, kEnd))) && is_all_zero(bytes_of(peek(last, 2 * kEnd)));
}

std::string LocalStorage::how_it_has_vanished() const {
  if (target_.is_device()) {
    return target_.device_attribute("dev").empty() ? "the device has been removed from the system"
                                                   : "";
  }
  const std::string path = target_.current_path();
  if (path == first_path_) return {};
  if (!path.ends_with(" (deleted)")) {
    return fmt::format(
        "it has been moved to {}, where a restart will not find it; move it back, or change the "
        "export",
        path);
  }
  return fmt::format(
      "it has been deleted or replaced, and its data is lost when the daemon lets go of it; unmap "
      "its clients and save it with 'cp --sparse=always /proc/{}/fd/{} NEW-FILE'",
      getpid(), file());
}

std::string LocalStorage::problem(const std::vector<LoopDevice>& loops) const {
  if (std::string how = how_it_has_vanished(); !how.empty()) return how;
  if (const std::uint64_t before = size_.before_shrink()) {
    return fmt::format(
        "it was cut down from {} bytes, and the data past the cut is lost; check it, then write "
        "'auto' to the export's resize attribute",
        before);
  }
  const auto loop = read_only_ ? std::nullopt : find_loop_user_by_name(target_, loops);
  if (!loop) return {};
  return fmt::format(
      "it is also in use by {}, so the two will corrupt it; detach that with 'losetup -d'",
      loop->describe());
}

void LocalStorage::grow(std::uint64_t size, bool stays_thick) {
  const std::string action = "cannot resize " + printable(target_.path());
  size_.look_for_shrink();
  const std::uint64_t before = size_.measure();
  if (size < before) throw Error(EINVAL, action, "shrinking it would destroy data");
  if (size > before) {
    if (target_.is_device()) {
      throw Error(EINVAL, action, "it is a block device", "grow it with its own tools");
    }
    if (read_only_) throw Error(EROFS, action, "it is exported read-only");
    check_size(size);
    if (stays_thick && measure_space().value_or(Space()).allocated >= before)
      preallocate(file(), {before, size - before}, action);
    if (ftruncate(file(), static_cast<off_t>(size)) != 0) throw Error(errno, action);
  }
}

void LocalStorage::make_writable() {
  if (!read_only_) return;
  Fd writable = open_file(false, std::chrono::milliseconds(100));
  // Atomic, and reads in flight keep the old description.
  if (dup3(writable.get(), file(), O_CLOEXEC) < 0) {
    throw Error(errno, "cannot reopen " + printable(target_.path()));
  }
  writable.reset();
  show_presence(file());
  read_only_ = false;
}

}  // namespace farblk
