#include "transport/path_choice.h"

#include <tuple>

namespace farblk {

ClientPath* PathChooser::choose(std::span<const std::unique_ptr<ClientPath>> paths,
                                std::uint32_t queue_depth) {
  if (paths.size() == 1) return paths[0]->is_up() ? paths[0].get() : nullptr;

  // Lower is better. No path gets the whole queue, or its silence would stall the others too.
  const auto rank = [&](ClientPath& path) {
    const std::uint64_t load = path.stats().in_flight;
    std::uint64_t cost = 0;
    if (policy == Policy::min_inflight) cost = load;
    if (policy == Policy::min_latency) cost = path.latency().count();
    return std::tuple(path.is_standby(), path.is_suspect(), load * 4 >= queue_depth * 3ULL, cost);
  };
  // Ties go to the first after the last choice, which is all there is to round-robin.
  ClientPath* best = nullptr;
  const std::size_t first = next_;
  for (std::size_t step = 0; step < paths.size(); ++step) {
    const std::size_t index = (first + step) % paths.size();
    ClientPath& path = *paths[index];
    if (path.is_up() && (best == nullptr || rank(path) < rank(*best))) {
      best = &path;
      next_ = index + 1;
    }
  }
  return best;
}

}  // namespace farblk
