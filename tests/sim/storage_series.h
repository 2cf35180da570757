// The storages that a story's disk is on, one after the other, and the check of each move.
#pragma once

#include <map>

#include "tests/sim/scenario.h"
#include "tests/sim/site.h"

namespace farblk::sim {

class StorageSeries {
 public:
  // `mounted` gives the medium that the server has, and `reported_id` the id that its first storage
  // shows.
  StorageSeries(World& world, Site& site, Hardware& hardware, Sabotage sabotage,
                std::function<Medium&()> mounted, std::function<std::string()> reported_id);

  // Both return a target. With a `suffix`, it passes for another disk.
  std::string place(unsigned number, const std::string& suffix = "");
  std::string place_new();  // For a move. It may be slow, fill up or fail.

  // Of all that the disk has been on or was to be on, the daemon must accept just one.
  unsigned valid();
  std::uint64_t moves() const { return moves_; }

 private:
  std::shared_ptr<SimStorage> open(unsigned number, const std::string& suffix = "");
  std::string id_of(unsigned number) const;
  void check_switch(const StateRecord& record);

  World& world_;
  Site& site_;
  Hardware& hardware_;
  Sabotage sabotage_;
  std::function<Medium&()> mounted_;
  std::function<std::string()> reported_id_;
  std::map<std::string, Copy> copies_;  // By id.
  std::uint64_t moves_ = 0;
};

}  // namespace farblk::sim
