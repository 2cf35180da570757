// One seed's story: a user works while things go wrong, then all heals and the disk is checked.
#pragma once

#include <cstdint>
#include <string>

namespace farblk::sim {

// A safeguard to take out, to show that the model notices.
enum class Sabotage : std::uint8_t {
  none,
  fence,
  fence_past_late_welcome,
  identity_check,
  sticky_sync_error,
  claims_across_names,
  generation_of_migration,
  generation_of_sharers,
  range_lock,
  stored_claim,
  gate,
  deadline,
  gate_of_snapshot,
  flush_of_snapshot,
  flush_of_all_queues,
  count_of_all_queues,
  fence_of_all_queues,
};

struct Outcome {
  std::string violation;  // Empty if every promise held.
  std::uint64_t fingerprint = 0;
  std::uint64_t reads = 0, writes = 0, flushes = 0, blocks = 0, on_further_queues = 0,
                snapshots = 0;
};

Outcome run_scenario(std::uint64_t seed, Sabotage sabotage = Sabotage::none);

}  // namespace farblk::sim
