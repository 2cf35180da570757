// Someone who keeps data on a mapping, and knows what the disk owes them. Like a filesystem, they
// never have two requests for one block in flight.
#pragma once

#include <list>

#include "client/remote/remote_disk.h"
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
  std::uint64_t reads = 0, writes = 0, flushes = 0, blocks = 0;  // That succeeded; and blockings.
};

class User {
 public:
  User(World& world, SimNetwork& network, Ledger& ledger, std::uint16_t number,
       ClientOptions options, RemoteDiskOptions wanted);

  void start();  // The client process.
  void crash();
  bool is_running() const { return process_ != nullptr; }
  RemoteDisk::State state() const { return process_->disk.state(); }
  bool is_idle() const { return requests_.empty(); }
  bool paused = false;

  // The operator's 'farblk resume', which accepts the disk as it is.
  void resume();
  void forgive() { floor_ = {}; }
  void unmap();
  void flush() { submit(IoKind::flush, 0, 0, false); }

  const Medium* medium() const { return medium_; }
  TimePoint accepted_at() const { return accepted_at_; }
  // Every write that was answered must be there.
  void check_final(const Contents& contents);

 private:
  using Serials = std::array<std::uint32_t, kBlocks>;

  struct Request : Io {
    User* user = nullptr;
    std::uint32_t serial = 0;
    Serials floor_at_start{};
  };
  struct Process {
    Process(World& world, ClientOptions options, RemoteDiskOptions disk_options)
        : loop(world),
          client(loop, std::move(options), nullptr, 1 << 20),
          disk(client, std::move(disk_options)) {}
    SimLoop loop;
    BlockClient client;
    RemoteDisk disk;
    Life life = new_life();
  };

  void accept_disk(const Evidence& evidence);
  void act();
  void submit(IoKind kind, std::size_t first, std::size_t count, bool fua);
  void on_done(Request& request);
  void check_success(const Request& request);
  void check(std::string_view what, std::size_t block, Stamp found, std::uint32_t floor);

  World& world_;
  Ledger& ledger_;
  std::uint16_t number_;
  ClientOptions options_;
  RemoteDiskOptions wanted_;  // The export and the mode.
  MemoryStore store_;
  const Medium* medium_ = nullptr;
  TimePoint accepted_at_;
  bool accepting_ = true;
  Serials floor_{};  // The last answered write of each block; 0 if the contents are unknown.
  std::array<bool, kBlocks> busy_{};
  std::list<Request> requests_;
  std::unique_ptr<Process> process_;
};

}  // namespace farblk::sim
