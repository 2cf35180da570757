// A disk behind a volatile cache, with Linux's manners: a failed sync forgets which blocks were
// dirty, a killed process's writes can still land, and a power cut tears those in flight.
#pragma once

#include <list>

#include "core/process/state_file.h"
#include "storage/managed_storage.h"
#include "tests/sim/world.h"

namespace farblk::sim {

inline constexpr std::size_t kBlocks = 24;
inline constexpr std::size_t kBlockSize = 1024;

// A block's contents, in its first bytes. A later write has a greater serial.
struct Stamp {
  std::uint32_t serial = 0;
  std::uint16_t block = 0;
  std::uint16_t writer = 0;
  bool is_twin = false;  // Of two writes that overlap in flight, and so have the same serial.

  bool is_same_write(const Stamp& other) const {
    return serial == other.serial && is_twin == other.is_twin;
  }
};
using Contents = std::array<Stamp, kBlocks>;

struct Medium {
  std::string id;
  Contents cached{}, stable{};
  std::array<bool, kBlocks> dirty{};
  // Not written since a power cut or a failed sync has set it back to what was stable.
  std::array<bool, kBlocks> is_set_back{};

  // It may be reached through a series of storages, each of which has replaced the last.
  unsigned storages = 1, present_storage = 0, newest_written = 0;

  void lose_power(World& world);
  void drop_clean_pages();
};

// What the scenario controls, and what outlives a daemon.
struct Hardware {
  bool stalls = false;      // Now and then, a single request.
  TimePoint stalled_until;  // All of them.
  // If it is above kBlockSize, the server must read, modify and write.
  std::uint32_t smallest_write = kBlockSize;
  bool modifies_without_lock = false;
  bool syncs_only_own_writes = false;  // Those that came through the same thread.
  bool ignores_syncs = false, ignores_overwrites = false;
  bool fail_next_sync = false;
  bool sync_has_failed = false;
  unsigned boots = 0, mounts = 0;
  bool names_cache_after_boot = false;  // Alone, as if it outlasted its mount.
  TimePoint full_until;                 // Writes may land in part, and fail.
  int error_when_full = ENOSPC;
  // A zero or trim carries no data. So it leaves the stamp of the latest one made for that block.
  Contents zeroes{};
  // Each lands its write, or only some blocks of it. A successor of the daemon waits for them, as
  // it does for the file lock.
  std::list<std::function<void(bool is_torn)>> writes_in_flight;
  std::function<void(const Medium&, Stamp)> on_write;
  std::function<void()> on_sync_start;
  Life power = new_life();
};

// What all simulated storages have in common. The Site fills it in.
class SimStorage : public ManagedStorage {
 public:
  void refresh_size() override {}
  void grow(std::uint64_t /*size*/, bool /*stays_thick*/) override {
    throw Error(EOPNOTSUPP, "cannot resize it");
  }
  void make_writable() override { is_read_only = false; }
  std::string snapshot_target(const std::string& name) const override {
    return target + "@" + name;
  }
  std::vector<FoundSnapshot> find_snapshots() const override { return list_snapshots(); }
  void roll_back_to(const ManagedStorage& /*snapshot*/) override { roll_back(); }

  std::string target;
  bool is_read_only = false;
  std::function<std::vector<FoundSnapshot>()> list_snapshots;
  std::function<void()> roll_back;
};

// What the target of a move has, until it has become the medium's storage.
struct Copy {
  Hardware hardware;
  Medium medium;
};

std::shared_ptr<SimStorage> make_storage(World& world, Hardware& hardware, Medium& medium,
                                         std::string reported_id, unsigned number = 0,
                                         Copy* copy = nullptr);

class MemoryFiles final : public StateFiles {
 public:
  std::optional<StateRecord> load(const std::string& name) override {
    const auto found = files_.find(name);
    if (found == files_.end()) return std::nullopt;
    StateRecord record = StateRecord::parse(found->second, name);
    if (falsify) falsify(record);
    return record;
  }
  void save(const std::string& name, const StateRecord& record) override {
    // A failed sync that cannot be stored is a documented limit, so there is always room for one.
    if (is_full && !name.ends_with(".sync-error")) throw Error(ENOSPC, "cannot write " + name);
    if (forgets_claims && name.ends_with(".claims") && files_.contains(name)) return;
    files_[name] = record.serialize();
    if (on_save) on_save(record);
    if (fails_late) throw NotDurable(EIO, "cannot sync the folder");
  }
  void remove(const std::string& name) override {
    files_.erase(name);
    if (fails_late) throw NotDurable(EIO, "cannot sync the folder");
  }
  std::vector<std::string> names() override {
    std::vector<std::string> all;
    all.reserve(files_.size());
    for (const auto& [name, text] : files_) all.push_back(name);
    return all;
  }

  std::function<void(StateRecord&)> falsify;  // What is loaded.
  std::function<void(const StateRecord&)> on_save;
  bool is_full = false, fails_late = false;
  bool forgets_claims =
      false;  // But for the first, so that a claim is granted without being stored.

 private:
  std::map<std::string, std::string> files_;
};

}  // namespace farblk::sim
