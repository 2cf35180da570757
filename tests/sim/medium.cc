#include "tests/sim/medium.h"

#include <algorithm>
#include <cstring>
#include <list>

#include "block/filters/sector_disk.h"

namespace farblk::sim {
namespace {

Geometry geometry_of(const Hardware& hardware) {
  return {.size = kBlocks * kBlockSize, .block_size = hardware.smallest_write};
}

using LastWriters = std::array<const SimLoop*, kBlocks>;

class MediumView final : public Disk {
 public:
  MediumView(World& world, Hardware& hardware, Medium& medium, LastWriters& writers, SimLoop& loop,
             unsigned number)
      : world_(world),
        hardware_(hardware),
        medium_(medium),
        writers_(writers),
        loop_(loop),
        number_(number) {}

  Geometry geometry() const override { return geometry_of(hardware_); }

  void submit(Io& io) override {
    if (validate(io, geometry()) != 0) world_.report("the storage got a request that it cannot do");
    if (number_ < (modifies(io.kind) ? medium_.present_storage : medium_.newest_written))
      world_.report("corruption: a storage was used after its replacement");
    if (modifies(io.kind)) medium_.newest_written = number_;
    const Duration stall = std::max(hardware_.stalled_until, world_.now()) - world_.now();
    const Duration delay = stall + world_.up_to(hardware_.stalls && world_.one_in(40) ? 5s : 2ms);
    if (modifies(io.kind)) {
      write(io, delay);
    } else if (io.kind == IoKind::flush) {
      sync(io, delay);
    } else if (io.kind == IoKind::extents) {
      world_.after(delay, &loop_, life_, [&io, extent = first_extent(io)] {
        io.extents = io.extents.first(1);
        io.extents[0] = extent;
        io.finish(0);
      });
    } else {
      world_.after(delay, &loop_, life_, [this, &io] {
        for (std::size_t at = 0; at < io.length; at += kBlockSize) {
          std::memcpy(io.data + at, &medium_.cached[(io.offset + at) / kBlockSize], sizeof(Stamp));
        }
        io.finish(0);
      });
    }
  }

 private:
  // What has never been written is a hole.
  Extent first_extent(const Io& io) const {
    const auto is_hole_at = [&](std::uint64_t at) {
      const Stamp* first = &medium_.cached[(io.offset + at) / kBlockSize];
      return std::all_of(first, first + hardware_.smallest_write / kBlockSize,
                         [](const Stamp& stamp) { return stamp.serial == 0; });
    };
    const bool is_hole = is_hole_at(0);
    std::uint64_t length = 0;
    while (length < io.length && is_hole_at(length) == is_hole) length += hardware_.smallest_write;
    return {length, is_hole, is_hole};
  }

  void write(Io& io, Duration delay) {
    std::vector<Stamp> stamps(io.length / kBlockSize);
    for (std::size_t i = 0; i < stamps.size(); ++i) {
      stamps[i] = hardware_.zeroes[io.offset / kBlockSize + i];
      if (io.kind == IoKind::write)
        std::memcpy(&stamps[i], io.data + i * kBlockSize, sizeof(Stamp));
      writers_[io.offset / kBlockSize + i] = &loop_;
    }
    const auto land = [&world = world_, &hardware = hardware_, &medium = medium_, stamps,
                       first = io.offset / kBlockSize](bool is_torn) {
      for (std::size_t block = first; block < first + stamps.size(); ++block) {
        if (is_torn && world.one_in(2)) continue;
        if (hardware.ignores_overwrites && medium.cached[block].serial != 0) continue;
        const Stamp stamp = stamps[block - first];
        // Writing a neighbour back as it was is nobody's write.
        const bool is_new =
            hardware.smallest_write == kBlockSize || stamp.serial != medium.cached[block].serial;
        if (is_new) hardware.on_write(medium, stamp);
        if (is_new) medium.is_set_back[block] = false;
        medium.cached[block] = stamp;
        medium.dirty[block] = true;
      }
    };
    const int error = io.kind != IoKind::trim && world_.now() < hardware_.full_until
                          ? hardware_.error_when_full
                          : 0;
    auto& in_flight = hardware_.writes_in_flight;
    world_.after(delay, nullptr, hardware_.power,
                 [&in_flight, error, entry = in_flight.insert(in_flight.end(), land)] {
                   (*entry)(error != 0);
                   in_flight.erase(entry);
                 });
    world_.after(delay + world_.up_to(100us), &loop_, life_, [&io, error] { io.finish(error); });
  }

  void sync(Io& io, Duration delay) {
    if (hardware_.on_sync_start) hardware_.on_sync_start();
    world_.after(delay, &loop_, life_,
                 [this, &io, dirty = medium_.dirty, contents = medium_.cached] {
                   const bool fails = std::exchange(hardware_.fail_next_sync, false);
                   if (fails) hardware_.sync_has_failed = true;
                   for (std::size_t block = 0; block < kBlocks; ++block) {
                     if (!dirty[block] || hardware_.ignores_syncs) continue;
                     if (hardware_.syncs_only_own_writes && writers_[block] != &loop_) continue;
                     if (!fails) medium_.stable[block] = contents[block];
                     medium_.dirty[block] = !medium_.cached[block].is_same_write(contents[block]);
                   }
                   io.finish(fails ? EIO : 0);
                 });
  }

  World& world_;
  Hardware& hardware_;
  Medium& medium_;
  LastWriters& writers_;
  SimLoop& loop_;
  unsigned number_;
  Life life_ = new_life();
};

// Reads, modifies and writes as the server does, but gives each request a lock of its own.
class UnlockedSectors final : public Disk {
 public:
  UnlockedSectors(EventLoop& loop, std::function<std::unique_ptr<Disk>()> open)
      : loop_(loop),
        open_(std::move(open)),
        geometry_(with_sectors(open_()->geometry(), kBlockSize)) {}

  Geometry geometry() const override { return geometry_; }
  void submit(Io& io) override {
    disks_.emplace_back(loop_, open_(), kBlockSize, locks_.emplace_back()).submit(io);
  }

 private:
  EventLoop& loop_;
  std::function<std::unique_ptr<Disk>()> open_;
  Geometry geometry_;
  std::list<RangeLock> locks_;
  std::list<SectorDisk> disks_;
};

class MediumStorage final : public SimStorage {
 public:
  MediumStorage(World& world, Hardware& hardware, Medium& medium, std::string id, unsigned number,
                Copy* copy)
      : world_(world),
        hardware_(hardware),
        medium_(medium),
        id_(std::move(id)),
        number_(number),
        copy_(copy) {}

  const std::string& id() const override { return id_; }
  std::string cache_id() const override {
    const unsigned mounts = hardware_.names_cache_after_boot ? 0 : hardware_.mounts;
    return fmt::format("{}.{}", hardware_.boots + mounts, number_);
  }
  Geometry geometry() const override {
    Geometry geometry = geometry_of(hardware_);
    geometry.read_only = is_read_only;
    return geometry;
  }
  std::unique_ptr<Disk> open(EventLoop& loop) override {
    if (!hardware_.modifies_without_lock) return open_view(loop);
    return std::make_unique<UnlockedSectors>(loop, [this, &loop] { return open_view(loop); });
  }

 private:
  std::unique_ptr<Disk> open_view(EventLoop& loop) {
    if (copy_ != nullptr && medium_.present_storage < number_) {
      return std::make_unique<MediumView>(world_, copy_->hardware, copy_->medium, writers_,
                                          static_cast<SimLoop&>(loop), 0);
    }
    return std::make_unique<MediumView>(world_, hardware_, medium_, writers_,
                                        static_cast<SimLoop&>(loop), number_);
  }

  World& world_;
  Hardware& hardware_;
  Medium& medium_;
  LastWriters writers_{};
  std::string id_;
  unsigned number_;
  Copy* copy_;
};

}  // namespace

void Medium::lose_power(World& world) {
  for (std::size_t block = 0; block < kBlocks; ++block) {
    if (dirty[block] && world.one_in(3)) stable[block] = cached[block];
  }
  dirty = {};
  cached = stable;
  is_set_back.fill(true);
}

void Medium::drop_clean_pages() {
  for (std::size_t block = 0; block < kBlocks; ++block) {
    if (dirty[block] || cached[block].is_same_write(stable[block])) continue;
    cached[block] = stable[block];
    is_set_back[block] = true;
  }
}

std::shared_ptr<SimStorage> make_storage(World& world, Hardware& hardware, Medium& medium,
                                         std::string reported_id, unsigned number, Copy* copy) {
  return std::make_shared<MediumStorage>(world, hardware, medium, std::move(reported_id), number,
                                         copy);
}

}  // namespace farblk::sim
