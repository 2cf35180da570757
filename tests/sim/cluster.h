// An image in a cluster, with Ceph's manners: an answered write is durable, one that was sent lands
// however late, and only the blocklist stops it.
#pragma once

#include <cstring>
#include <set>

#include "storage/arbiter.h"
#include "tests/sim/medium.h"

namespace farblk::sim {

struct Cluster {
  Medium medium{.id = "image"};
  Arbiter::Standing shared;
  std::uint64_t terms = 0, lock_owner = 0;  // A term stands for its client.
  std::set<std::uint64_t> blocklist;
  bool has_blocklist = true, shows_claims = true;
  std::function<void(Stamp)> on_write;
  Life life = new_life();
};

// One run of a gateway has it open.
class ClusterImage final : public SimStorage, Arbiter {
 public:
  ClusterImage(World& world, Cluster& cluster) : world_(world), cluster_(cluster) {}
  ~ClusterImage() override = default;

  TimePoint cut_off_until;

  const std::string& id() const override { return cluster_.medium.id; }
  std::string cache_id() const override { return ""; }
  bool has_cache() const override { return false; }
  Arbiter* arbiter() override { return this; }
  Geometry geometry() const override { return {kBlocks * kBlockSize, kBlockSize}; }
  std::unique_ptr<Disk> open(EventLoop& loop) override {
    return std::make_unique<View>(*this, static_cast<SimLoop&>(loop));
  }

 private:
  class View final : public Disk {
   public:
    View(ClusterImage& image, SimLoop& loop) : image_(image), loop_(loop) {}
    Geometry geometry() const override { return image_.geometry(); }

    void submit(Io& io) override {
      World& world = image_.world_;
      const Duration delay =
          std::max(image_.cut_off_until, world.now()) - world.now() + world.up_to(2ms);
      const auto result = std::make_shared<int>(0);
      if (io.kind == IoKind::write) send_write(io, delay, result);
      world.after(delay + world.up_to(100us), &loop_, life_, [this, &io, result] {
        for (std::size_t at = 0; io.kind == IoKind::read && at < io.length; at += kBlockSize) {
          const Stamp& stamp = image_.cluster_.medium.stable[(io.offset + at) / kBlockSize];
          std::memcpy(io.data + at, &stamp, sizeof stamp);
        }
        ++image_.completions_;
        io.finish(*result);
      });
    }

   private:
    void send_write(const Io& io, Duration delay, const std::shared_ptr<int>& result) {
      std::vector<Stamp> stamps(io.length / kBlockSize);
      for (std::size_t i = 0; i < stamps.size(); ++i)
        std::memcpy(&stamps[i], io.data + i * kBlockSize, sizeof(Stamp));
      Cluster& cluster = image_.cluster_;
      const std::uint64_t term = image_.may_write_ ? image_.term_ : 0;
      image_.world_.after(delay, nullptr, cluster.life, [&cluster, stamps, term, result] {
        if (term == 0 || cluster.blocklist.contains(term)) return void(*result = kNotServedHere);
        for (const Stamp& stamp : stamps) {
          cluster.on_write(stamp);
          cluster.medium.stable[stamp.block] = stamp;
        }
      });
    }

    ClusterImage& image_;
    SimLoop& loop_;
    Life life_ = new_life();
  };

  Standing look() override {
    Standing standing = cluster_.shared;
    if (!cluster_.shows_claims) standing.record = own_record_;
    return standing;
  }
  bool begin_term(std::uint64_t version) override {
    term_ = ++cluster_.terms;
    former_owner_ = cluster_.lock_owner;
    if (cluster_.shared.version != version) return false;
    version_ = ++cluster_.shared.version;
    return true;
  }
  bool fence_others() override {
    if (cluster_.lock_owner != 0 && cluster_.lock_owner != former_owner_)
      throw Error(EAGAIN, "another has just taken the lock");
    if (cluster_.has_blocklist) cluster_.blocklist.insert(cluster_.lock_owner);
    cluster_.lock_owner = term_;
    may_write_ = true;
    return false;
  }
  bool is_ours() const {
    return cluster_.shared.version == version_ && !cluster_.blocklist.contains(term_);
  }
  bool beat() override { return is_ours() && ++cluster_.shared.beats != 0; }
  bool save(const StateRecord& record) override {
    if (!is_ours()) return false;
    cluster_.shared.record = own_record_ = record;
    version_ = ++cluster_.shared.version;
    return true;
  }
  void end_term() override {
    may_write_ = false;
    if (cluster_.lock_owner == term_) cluster_.lock_owner = 0;
  }
  std::uint64_t completions() const override { return completions_; }

  World& world_;
  Cluster& cluster_;
  std::uint64_t term_ = 0, former_owner_ = 0, version_ = 0, completions_ = 0;
  bool may_write_ = false;
  std::optional<StateRecord> own_record_;
};

}  // namespace farblk::sim
