#include "storage/rbd/space_gauge.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace farblk::rbd {
namespace {

using std::chrono::steady_clock;

constexpr int kRestPerWork = 100;
constexpr steady_clock::duration kShortestRest = std::chrono::seconds(2);
constexpr steady_clock::duration kLongestRest = std::chrono::minutes(5);
constexpr steady_clock::duration kRestForMonitors = std::chrono::seconds(10);
// Without fast-diff, librbd asks for each object.
constexpr std::uint64_t kMostObjectsToAskFor = 4096;

std::uint64_t allocated_bytes(const Connection& connection) {
  const Image::Facts& facts = connection.facts;
  const bool is_quick =
      facts.has_fast_diff || facts.size / facts.object_size <= kMostObjectsToAskFor;
  if (!is_quick || facts.size == 0) return facts.size;
  std::uint64_t sum = 0;
  for (const Range& range : connection.image->used_ranges({0, facts.size})) sum += range.length;
  return std::min(sum, facts.size);
}

// One answer serves all images of a pool, since each question goes into the monitors' audit log.
class PoolGauge {
 public:
  static PoolGauge& of(const std::string& pool) {
    static std::mutex mutex;
    static auto* const all = new std::map<std::string, PoolGauge>;  // Helpers may outlast main().
    const std::lock_guard lock(mutex);
    return (*all)[pool];
  }

  std::optional<PoolSpace> measure(const Connection& connection) {
    const std::lock_guard lock(mutex_);
    if (steady_clock::now() < next_) return last_;
    last_ = connection.client->space_of(connection.facts.data_pool);
    next_ = steady_clock::now() + kRestForMonitors;
    return last_;
  }

 private:
  std::mutex mutex_;
  std::optional<PoolSpace> last_;
  steady_clock::time_point next_;
};

std::optional<Space> ask_cluster(const Connection& connection) {
  std::string name =
      fmt::format("rbd:{}:{}", connection.client->cluster_id(), connection.facts.data_pool);
  const auto pool = PoolGauge::of(name).measure(connection);
  if (!pool) return std::nullopt;
  std::uint64_t free = pool->available;
  if (pool->quota != 0) free = std::min(free, pool->quota - std::min(pool->quota, pool->stored));
  const std::uint64_t allocated = allocated_bytes(connection);
  return Space{.pool = std::move(name),
               .allocated = allocated,
               .may_yet_take = connection.facts.size,  // Anyone may have made a snapshot.
               .pool_free = free,
               .pool_size = pool->stored + free};
}

}  // namespace

std::optional<Space> SpaceGauge::measure(const Connection& connection) {
  const std::lock_guard lock(mutex_);
  const auto began = steady_clock::now();
  if (began < next_) return last_;
  try {
    last_ = ask_cluster(connection);
  } catch (const std::system_error&) {
    last_.reset();  // The gateway reports a cluster that is out of reach.
  }
  const auto ended = steady_clock::now();
  next_ = ended + std::clamp((ended - began) * kRestPerWork, kShortestRest, kLongestRest);
  return last_;
}

}  // namespace farblk::rbd
