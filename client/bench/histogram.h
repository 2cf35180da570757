#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace farblk {

// Counts values, such as latencies in nanoseconds, to within 2%. For one thread.
class Histogram {
 public:
  void add(std::uint64_t value) {
    ++counts_[bucket_of(value)];
    ++count_;
    sum_ += value;
    max_ = std::max(max_, value);
  }

  std::uint64_t count() const { return count_; }
  std::uint64_t sum() const { return sum_; }
  std::uint64_t max() const { return max_; }

  // The value that this fraction of all values does not exceed; 0 if there is none.
  std::uint64_t percentile(double fraction) const {
    const auto rank = static_cast<std::uint64_t>(std::ceil(fraction * static_cast<double>(count_)));
    std::uint64_t seen = 0;
    for (std::size_t bucket = 0; bucket < kBuckets; ++bucket) {
      seen += counts_[bucket];
      if (seen >= rank) return std::min(middle_of(bucket), max_);
    }
    return max_;
  }

 private:
  // Each power of two is cut into 32 buckets.
  static constexpr unsigned kStepBits = 5;
  static constexpr std::size_t kBuckets = (65 - kStepBits) << kStepBits;

  static std::size_t bucket_of(std::uint64_t value) {
    const unsigned shift = std::bit_width(value >> (kStepBits + 1));
    return (std::size_t{shift} << kStepBits) + (value >> shift);
  }
  static std::uint64_t middle_of(std::size_t bucket) {
    const std::size_t shift = std::max<std::size_t>(bucket >> kStepBits, 1) - 1;
    return ((bucket - (shift << kStepBits)) << shift) + (std::uint64_t{1} << shift) / 2;
  }

  std::array<std::uint64_t, kBuckets> counts_{};
  std::uint64_t count_ = 0, sum_ = 0, max_ = 0;
};

}  // namespace farblk
