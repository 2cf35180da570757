// Someone who keeps data on a mapping, and knows what the disk owes them. Like a filesystem, they
// have one request for a block in flight, except that they may send a write twice at once.
#pragma once

#include <list>
#include <set>

#include "client/remote/remote_volume.h"
#include "core/process/record_writer.h"
#include "tests/sim/careless_replay.h"
#include "tests/sim/medium.h"
#include "tests/sim/network.h"

namespace farblk::sim {

// What all users share.
struct Ledger {
  std::uint32_t last_serial = 0;
  std::function<Medium&(const std::string& reported_id)> medium_of;
  // Whether the scenario has given a reason for these. Without one, they are violations.
  bool blocking_is_justified = false;
  bool errors_are_justified = false;
  bool power_was_cut = false;     // A reason to block only for those who cannot replay.
  bool disk_may_be_slow = false;  // A request may rightly wait for it beyond its deadline.
  // Between two blockages a path shows that it is alive, and so is given up only later.
  TimePoint links_recover_at;
  bool pool_was_full = false;
  std::uint64_t reads = 0, writes = 0, flushes = 0, blocks = 0;  // That succeeded; and blockings.
  std::uint64_t snapshots = 0, replays = 0;
  std::uint64_t on_further_queues = 0;  // Requests that succeeded on one that had joined.
};

class User {
 public:
  User(World& world, SimNetwork& network, Ledger& ledger, std::uint16_t number,
       ClientOptions options, RemoteOptions wanted);

  void start();  // The client process.
  void crash();
  bool is_running() const { return process_ != nullptr; }
  RemoteState state() const { return disk().state(); }
  MemoryFiles& store() { return *store_; }
  bool may_replay() const { return disk().replay_state() == "ready"; }
  const Evidence& evidence() const { return disk().evidence(); }
  bool is_idle() const { return requests_.empty(); }
  // To a request that it made after that time.
  bool has_had_an_answer_since(TimePoint time) const { return latest_served_ > time; }
  bool paused = false;
  // The blocks that it uses. Those who write at the same time keep to different ones.
  std::size_t first_block = 0, end_block = kBlocks;
  // Its outage limit, as the model expects it to be kept.
  std::optional<Duration> expected_limit;
  // It then writes only through its further queues, and nobody counts those writes as unflushed.
  bool counts_only_first_queue = false;
  Contents* zeroes = nullptr;  // If not null, it also zeroes and trims. See Hardware.
  bool sends_twins = false;
  bool forgets_flush_errors = false;     // At a restart.
  bool has_room_for_all_writes = false;  // And is a writer that may replay them.
  ReplayMistake replay_mistake = ReplayMistake::none;
  std::function<Uuid()> early_epoch;  // If set, it stores this when a replay begins.
  std::uint32_t handed_over_at = 0;   // Its writes up to this serial may be overwritten by others.

  // The operator's 'farblk resume', which accepts the disk as it is.
  void resume();
  void forgive() {
    floor_ = {};
    last_read_ = {};
  }
  void unmap();
  void flush() { submit(IoKind::flush, 0, 0, false); }

  void accept(const Medium& medium, TimePoint time);
  const Medium* medium() const { return medium_; }
  TimePoint accepted_at() const { return accepted_at_; }
  using Serials = std::array<std::uint32_t, kBlocks>;
  const Serials& answered_writes() const { return floor_; }
  std::uint32_t last_answered(std::size_t block) const { return last_answered_[block]; }
  void check_holds(std::string_view what, const Contents& contents, const Serials& writes);

 private:
  struct Request : Io {
    User* user = nullptr;
    std::size_t queue = 0;
    std::uint32_t serial = 0;
    bool is_twin = false;
    TimePoint admitted_at;
    Serials floor_at_start{};
  };
  class EvidenceOnFile;
  struct Process {
    Process(World& world, const std::shared_ptr<MemoryFiles>& files, RemoteOptions options);
    SimLoop loop;
    RecordWriter evidence_file;
    RemoteVolume volume;
    // One of each for each queue.
    std::vector<EventLoop*> loops;
    std::vector<std::shared_ptr<Disk>> views, ungated_views;
    std::uint64_t replays_counted = 0;
    Life life = new_life();
  };

  StateRecord record_of(const Evidence& evidence) const;
  void store_evidence(const Evidence& evidence, Done stored);
  void on_disk_changed();
  bool may_block() const;
  FirstQueue& disk() const { return process_->volume.first_queue(); }
  Disk& disk_of(const Request& request) { return *process_->views[request.queue]; }
  bool has_a_path() const;
  void check_deadline();
  void act();
  void submit(IoKind kind, std::size_t first, std::size_t count, bool fua, bool is_twin = false);
  void change(std::size_t first, std::size_t count, bool fua);
  void on_done(Request& request);
  void check_owed_error(const Request& flush);
  void check_success(const Request& request);
  void check_read(std::size_t block, Stamp found);
  void check(std::string_view what, std::size_t block, Stamp found, std::uint32_t floor);

  World& world_;
  Ledger& ledger_;
  std::uint16_t number_;
  ClientOptions options_;
  RemoteOptions wanted_;  // The export, the mode and the number of queues.
  std::shared_ptr<MemoryFiles> store_ = std::make_shared<MemoryFiles>();
  const Medium* medium_ = nullptr;
  TimePoint accepted_at_, latest_served_;
  bool accepting_ = true;
  TimePoint offered_at_;  // When the disk that it is accepting was opened for it.
  std::optional<TimePoint> no_path_since_;
  Serials floor_{};  // The last answered write of each block; 0 if the contents are unknown.
  Serials last_answered_{};  // The same, but never forgiven.
  Contents last_read_{};
  std::set<std::uint32_t> unsettled_;  // Writes that have failed, or were out at a crash.
  bool inherits_writes_ = false;       // From a run that has crashed, and it has not flushed since.
  // When a failed flush of the mapping's own was stored, unless one of ours has failed since.
  std::optional<TimePoint> owed_error_since_;
  bool adapter_stops_slowly_ = false;
  std::array<int, kBlocks> busy_{};
  std::list<Request> requests_;
  std::unique_ptr<Process> process_;
};

}  // namespace farblk::sim
