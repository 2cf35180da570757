#include "tests/sim/medium.h"

#include <cstring>

namespace farblk::sim {
namespace {

constexpr Geometry kSimGeometry{.size = kBlocks * kBlockSize, .block_size = kBlockSize};

class MediumView final : public Disk {
 public:
  MediumView(World& world, Hardware& hardware, Medium& medium, SimLoop& loop)
      : world_(world), hardware_(hardware), medium_(medium), loop_(loop) {}

  Geometry geometry() const override { return kSimGeometry; }

  void submit(Io& io) override {
    const Duration delay = world_.up_to(hardware_.stalls && world_.one_in(40) ? 5s : 2ms);
    if (io.kind == IoKind::write) {
      write(io, delay);
    } else if (io.kind == IoKind::flush) {
      sync(io, delay);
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
  void write(Io& io, Duration delay) {
    std::vector<Stamp> stamps(io.length / kBlockSize);
    for (std::size_t i = 0; i < stamps.size(); ++i) {
      std::memcpy(&stamps[i], io.data + i * kBlockSize, sizeof(Stamp));
    }
    ++hardware_.writes_in_flight;
    world_.after(delay, nullptr, hardware_.power,
                 [&hardware = hardware_, &medium = medium_, stamps,
                  block = io.offset / kBlockSize]() mutable {
                   --hardware.writes_in_flight;
                   for (const Stamp stamp : stamps) {
                     hardware.on_write(medium, stamp);
                     medium.cached[block] = stamp;
                     medium.dirty[block++] = true;
                   }
                 });
    world_.after(delay + world_.up_to(100us), &loop_, life_, [&io] { io.finish(0); });
  }

  void sync(Io& io, Duration delay) {
    if (hardware_.on_sync_start) hardware_.on_sync_start();
    world_.after(delay, &loop_, life_,
                 [this, &io, dirty = medium_.dirty, contents = medium_.cached] {
                   const bool fails = std::exchange(hardware_.fail_next_sync, false);
                   for (std::size_t block = 0; block < kBlocks; ++block) {
                     if (!dirty[block]) continue;
                     if (!fails) medium_.stable[block] = contents[block];
                     medium_.dirty[block] = medium_.cached[block].serial != contents[block].serial;
                   }
                   io.finish(fails ? EIO : 0);
                 });
  }

  World& world_;
  Hardware& hardware_;
  Medium& medium_;
  SimLoop& loop_;
  Life life_ = new_life();
};

class MediumStorage final : public Storage {
 public:
  MediumStorage(World& world, Hardware& hardware, Medium& medium, std::string id)
      : world_(world), hardware_(hardware), medium_(medium), id_(std::move(id)) {}

  const std::string& id() const override { return id_; }
  std::string cache_id() const override { return std::to_string(hardware_.boots); }
  Geometry geometry() const override { return kSimGeometry; }
  std::unique_ptr<Disk> open(EventLoop& loop) override {
    return std::make_unique<MediumView>(world_, hardware_, medium_, static_cast<SimLoop&>(loop));
  }

 private:
  World& world_;
  Hardware& hardware_;
  Medium& medium_;
  std::string id_;
};

}  // namespace

void Medium::lose_power(World& world) {
  for (std::size_t block = 0; block < kBlocks; ++block) {
    if (dirty[block] && world.one_in(3)) stable[block] = cached[block];
  }
  dirty = {};
  cached = stable;
}

void Medium::drop_clean_pages() {
  for (std::size_t block = 0; block < kBlocks; ++block) {
    if (!dirty[block]) cached[block] = stable[block];
  }
}

std::shared_ptr<Storage> make_storage(World& world, Hardware& hardware, Medium& medium,
                                      std::string reported_id) {
  return std::make_shared<MediumStorage>(world, hardware, medium, std::move(reported_id));
}

}  // namespace farblk::sim
