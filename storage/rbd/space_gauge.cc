#include "storage/rbd/space_gauge.h"

#include <fmt/format.h>

#include <algorithm>

namespace farblk::rbd {
namespace {

using std::chrono::steady_clock;

constexpr int kRestPerWork = 100;
constexpr steady_clock::duration kShortestRest = std::chrono::seconds(2);
constexpr steady_clock::duration kLongestRest = std::chrono::minutes(5);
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

std::optional<Space> ask_cluster(const Connection& connection) {
  const std::int64_t pool_id = connection.facts.data_pool;
  const auto pool = connection.client->space_of(pool_id);
  if (!pool) return std::nullopt;
  std::uint64_t free = pool->available;
  if (pool->quota != 0) free = std::min(free, pool->quota - std::min(pool->quota, pool->stored));
  const std::uint64_t allocated = allocated_bytes(connection);
  return Space{.pool = fmt::format("rbd:{}:{}", connection.client->cluster_id(), pool_id),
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
