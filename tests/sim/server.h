// One run of a daemon on three threads: the real transport, RNBD target, exports, store and
// commands.
#pragma once

#include "daemon/exports/exports.h"
#include "daemon/targets/target.h"
#include "tests/sim/network.h"
#include "tests/sim/site.h"

namespace farblk::sim {

inline constexpr Duration kSimGrace = 1500ms;

ExportSpec sim_export(const std::string& name, const std::string& target);  // Open to all.

// Empty until the command has ended, and then with its error, or with empty text.
using Answer = std::shared_ptr<std::optional<std::string>>;

class SimServer {
 public:
  struct Options {
    std::uint32_t queue_depth = 8;
    std::string host = "server";
    // Those of its settings. volume() is that of the first, which is never withdrawn.
    std::vector<ExportSpec> exports;
  };

  // It runs the world until those exports are open.
  SimServer(World& world, SimNetwork& network, Site& site, Options options);

  Exports& exports() { return exports_; }
  std::shared_ptr<const Export> exported(const std::string& name) const;  // Or null.
  Volume& volume() const { return *exported(options_.exports.front().name)->volume; }
  SimLoop& control() { return control_; }
  SimLoop& worker() { return first_worker_; }

  // Gives it to the control thread.
  Answer command(const std::function<void(const Done&)>& give);
  // A reload takes all exports but the first away, and a later one brings them back.
  void withdraw_exports(Duration time);
  void move(const std::string& target, std::uint64_t bytes_per_second);  // The first export.
  void cancel_move();
  Answer shut_down();  // As on SIGTERM.

 private:
  void reload(std::span<const ExportSpec> wanted);
  void restore_exports();

  Options options_;
  SimLoop control_, first_worker_, second_worker_;
  Exports exports_;
  std::unique_ptr<Target> target_;
  std::shared_ptr<void> accepting_;
  Timer restore_exports_;
};

}  // namespace farblk::sim
