// Keeps a complaint that lasts from filling the log.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "farblk/error.h"

namespace farblk::log {

// A line is written the first few times. Its repeats are then counted, and summed up at intervals
// that grow to an hour. Lines that differ only in a peer's port or in figures are repeats. Those
// that also differ in names with digits, as sessions have, are folded only when there are many.
class Folding {
 public:
  using Time = std::chrono::steady_clock::time_point;
  struct Summary {
    LogLevel level = LogLevel::info;
    std::string text;
  };

  static constexpr std::size_t kMostKinds = 1024;  // Of each likeness. Further ones are not folded.

  bool admit(LogLevel level, std::string_view text, Time now);  // False if it was counted instead.
  std::vector<Summary> take_due(Time now);
  std::vector<Summary> take_all(Time now);

 private:
  struct Allowance {
    int lines = 0;
    std::chrono::seconds for_one_more{};
  };
  struct Kind {
    Time last_seen, spent_until, counting_since;
    std::size_t summaries = 0;
    std::uint64_t count = 0;  // Since the last summary.
    Summary latest;
  };
  using Kinds = std::map<std::size_t, Kind>;  // By the hash of what its lines have in common.

  static bool admit(Kinds& kinds, std::string_view pattern, Allowance allowance, LogLevel level,
                    std::string_view text, Time now);
  std::vector<Summary> take(Time now, bool all);

  Kinds repeats_, families_;
  Time next_look_;
};

}  // namespace farblk::log
