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
  stop_of_adapter,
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
  wait_for_room,
  stored_flush_error,
  blocklist,
  claims_across_gateways,
  hold_on_new_users,
  survey_of_snapshots,
  record_of_replacement,
  tracking_of_move,
  flush_of_move,
  mark_of_rollback,
  claim_of_handover,
  cache_of_handover,
  confirmation_of_path,
  memory_of_host,
  key_of_host,
  mark_of_unflushed_host,
  replay_keeps_before_the_answer,  // These ten are in the order of ReplayMistake.
  replay_trusts_pieces_from_before,
  replay_retires_too_much,
  replay_overlooks_fua,
  replay_overlooks_zeroes,
  replay_overlooks_trims,
  replay_lets_writes_overlap,
  replay_cuts_beneath_failed_writes,
  replay_keeps_its_own_ledger,
  replay_denies_gaps,
  replay_stores_epoch_early,
  replay_over_other_writers,
  replay_after_remount,
  replay_waits_for_room,
  replay_before_snapshot,
  write_through_of_migration,
  flush_of_all_queues,
  count_of_all_queues,
  fence_of_all_queues,
};

struct Outcome {
  std::string violation;  // Empty if every promise held.
  std::uint64_t fingerprint = 0;
  std::uint64_t reads = 0, writes = 0, flushes = 0, blocks = 0, on_further_queues = 0,
                snapshots = 0, replays = 0, terms = 0, moves = 0, commands = 0, handovers = 0,
                returns = 0;
};

Outcome run_scenario(std::uint64_t seed, Sabotage sabotage = Sabotage::none);
Outcome run_gateway_scenario(std::uint64_t seed, Sabotage sabotage = Sabotage::none);
Outcome run_command_scenario(std::uint64_t seed, Sabotage sabotage = Sabotage::none);
Outcome run_handover_scenario(std::uint64_t seed, Sabotage sabotage = Sabotage::none);
Outcome run_host_scenario(std::uint64_t seed, Sabotage sabotage = Sabotage::none);
// Only the network fails, and every mapping has a short outage limit.
Outcome run_deadline_scenario(std::uint64_t seed, Sabotage sabotage = Sabotage::none);

}  // namespace farblk::sim
