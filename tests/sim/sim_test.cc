// Promises 1 to 5, on the real code with a simulated network, clock and disk.
//   FARBLK_SIM_SEED=N      replays that seed alone, with its log
//   FARBLK_SIM_SECONDS=N   runs fresh seeds for that long
#include <gtest/gtest.h>

#include <chrono>
#include <iostream>
#include <random>

#include "core/text.h"
#include "tests/sim/scenario.h"

namespace farblk::sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::uint64_t kSeeds = 250;  // Each takes fifteen times as long there.
#else
constexpr std::uint64_t kSeeds = 1000;
#endif

std::optional<std::uint64_t> setting(const char* name) {
  const char* text = secure_getenv(name);
  return text != nullptr ? parse_number(text) : std::nullopt;
}

class Simulation : public testing::Test {
 protected:
  void SetUp() override {
    set_log_level(LogLevel::error);
    set_log_handler([](LogLevel, std::string_view) {});
  }

  using Story = Outcome (*)(std::uint64_t seed, Sabotage);

  // Returns what the seeds did together, and their number.
  static std::pair<Outcome, std::uint64_t> expect_promises_kept(Story story, std::uint64_t seeds) {
    std::uint64_t first = 1;
    if (const auto seed = setting("FARBLK_SIM_SEED")) {
      set_log_level(LogLevel::debug);
      set_log_handler(nullptr);
      first = *seed;
      seeds = 1;
    }
    const auto seconds = setting("FARBLK_SIM_SECONDS");
    const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(seconds.value_or(0));
    if (seconds) first = std::random_device()();
    std::cout << "first seed " << first << "\n" << std::flush;
    Outcome total;
    std::uint64_t seed = first;
    for (; !HasFailure() && (seed < first + seeds || std::chrono::steady_clock::now() < end);
         ++seed) {
      const Outcome outcome = story(seed, Sabotage::none);
      EXPECT_EQ(outcome.violation, "") << "replay it with FARBLK_SIM_SEED=" << seed;
      for (const auto count :
           {&Outcome::reads, &Outcome::writes, &Outcome::flushes, &Outcome::blocks,
            &Outcome::on_further_queues, &Outcome::snapshots, &Outcome::replays, &Outcome::terms,
            &Outcome::moves, &Outcome::commands, &Outcome::handovers, &Outcome::returns}) {
        total.*count += outcome.*count;
      }
    }
    return {total, seed - first};
  }

  static void expect_corruption(Sabotage sabotage, Story story = run_scenario) {
    expect_violation(sabotage, "corruption", story);
  }

  static void expect_violation(Sabotage sabotage, std::string_view kind,
                               Story story = run_scenario) {
    for (std::uint64_t seed = 1; seed <= 1000; ++seed) {
      const std::string violation = story(seed, sabotage).violation;
      if (violation.find(kind) == std::string::npos) continue;
      std::cout << "seed " << seed << " " << violation << "\n";
      EXPECT_EQ(story(seed, Sabotage::none).violation, "");
      return;
    }
    FAIL() << "1000 seeds found nothing";
  }
};

TEST_F(Simulation, KeepsThePromises) {
  const auto [total, seeds] = expect_promises_kept(run_scenario, kSeeds);
  if (seeds < kSeeds) return;
  std::cout << seeds << " seeds: " << total.reads << " reads, " << total.writes << " writes, "
            << total.flushes << " flushes, " << total.snapshots << " snapshots, " << total.replays
            << " replays, " << total.blocks << " refusals to resume\n";
  EXPECT_GT(total.reads, 10 * seeds);
  EXPECT_GT(total.blocks, 0U);
  EXPECT_GT(total.snapshots, 0U);
  EXPECT_GT(total.moves, 0U);
  EXPECT_GT(total.replays, seeds / 10);
  EXPECT_GT(total.on_further_queues, total.reads / 4);
}

TEST_F(Simulation, KeepsThePromisesAcrossGateways) {
  const auto [total, seeds] = expect_promises_kept(run_gateway_scenario, kSeeds / 5);
  if (seeds < kSeeds / 5) return;
  std::cout << seeds << " seeds: " << total.writes << " writes, " << total.terms << " terms\n";
  EXPECT_GT(total.terms, 2 * seeds);
}

TEST_F(Simulation, KeepsThePromisesUnderAnOperatorsCommands) {
  const auto [total, seeds] = expect_promises_kept(run_command_scenario, kSeeds / 2);
  if (seeds < kSeeds / 2) return;
  EXPECT_GT(total.commands, 5 * seeds);
  EXPECT_GT(total.snapshots, seeds);
}

// Few seeds of the first story have both a limit and a network that is bad enough to reach it.
TEST_F(Simulation, KeepsThePromisesAtShortOutageLimits) {
  const auto [total, seeds] = expect_promises_kept(run_deadline_scenario, kSeeds / 4);
  EXPECT_GT(total.writes, seeds);
}

TEST_F(Simulation, KeepsThePromisesForAConnectionThatIsHandedOver) {
  const auto [total, seeds] = expect_promises_kept(run_handover_scenario, kSeeds / 2);
  if (seeds < kSeeds / 2) return;
  EXPECT_GT(total.handovers, seeds);
}

TEST_F(Simulation, KeepsThePromisesForAHostWithoutEvidence) {
  const auto [total, seeds] = expect_promises_kept(run_host_scenario, kSeeds / 2);
  if (seeds < kSeeds / 2) return;
  EXPECT_GT(total.returns, seeds);
}

TEST_F(Simulation, ASeedReplaysExactly) {
  for (std::uint64_t seed = 1; seed <= 10; ++seed) {
    EXPECT_EQ(run_scenario(seed).fingerprint, run_scenario(seed).fingerprint) << "seed " << seed;
  }
}

TEST_F(Simulation, FindsCorruptionWithoutTheFence) { expect_corruption(Sabotage::fence); }
TEST_F(Simulation, FindsCorruptionIfABufferIsUsedBeforeItsPathHasStopped) {
  expect_corruption(Sabotage::stop_of_adapter);
}
TEST_F(Simulation, FindsCorruptionIfALateWelcomeEndsAFence) {
  expect_corruption(Sabotage::fence_past_late_welcome);
}
TEST_F(Simulation, FindsCorruptionWithoutTheIdentityCheck) {
  expect_corruption(Sabotage::identity_check);
}
TEST_F(Simulation, FindsCorruptionWithoutTheStickySyncError) {
  expect_corruption(Sabotage::sticky_sync_error);
}
TEST_F(Simulation, FindsCorruptionIfEachNameOfADiskHasItsOwnClaims) {
  expect_corruption(Sabotage::claims_across_names);
}
TEST_F(Simulation, FindsCorruptionIfAMigrationNeverEnds) {
  expect_corruption(Sabotage::generation_of_migration);
}
TEST_F(Simulation, FindsCorruptionIfSharersAlwaysResume) {
  expect_corruption(Sabotage::generation_of_sharers);
}
TEST_F(Simulation, FindsCorruptionWithoutTheRangeLock) { expect_corruption(Sabotage::range_lock); }
TEST_F(Simulation, FindsCorruptionIfAClaimIsGrantedWithoutBeingStored) {
  expect_corruption(Sabotage::stored_claim);
}
TEST_F(Simulation, FindsCorruptionIfADeadConnectionDoesNotCloseTheGate) {
  expect_corruption(Sabotage::gate);
}
TEST_F(Simulation, FindsCorruptionIfAFlushCoversOnlyItsOwnQueue) {
  expect_corruption(Sabotage::flush_of_all_queues);
}
TEST_F(Simulation, FindsCorruptionIfOnlyTheFirstQueueCountsUnflushedWrites) {
  expect_corruption(Sabotage::count_of_all_queues);
}
TEST_F(Simulation, FindsCorruptionIfAFailedWriteIsFencedOnlyOnItsOwnQueue) {
  expect_corruption(Sabotage::fence_of_all_queues);
}
TEST_F(Simulation, FindsCorruptionIfASnapshotLeavesTheGateOpen) {
  expect_corruption(Sabotage::gate_of_snapshot);
}
TEST_F(Simulation, FindsCorruptionIfASnapshotOverlooksAFailedSync) {
  expect_corruption(Sabotage::flush_of_snapshot);
}
TEST_F(Simulation, FindsCorruptionIfAWriteIsKeptBeforeItsAnswer) {
  expect_corruption(Sabotage::replay_keeps_before_the_answer);
}
TEST_F(Simulation, FindsCorruptionIfPiecesFromBeforeAReplayAreTrusted) {
  expect_corruption(Sabotage::replay_trusts_pieces_from_before);
}
TEST_F(Simulation, FindsCorruptionIfAFlushRetiresLaterWrites) {
  expect_corruption(Sabotage::replay_retires_too_much);
}
TEST_F(Simulation, FindsCorruptionIfAReplayOverlooksFua) {
  expect_corruption(Sabotage::replay_overlooks_fua);
}
TEST_F(Simulation, FindsCorruptionIfAReplayOverlooksZeroes) {
  expect_corruption(Sabotage::replay_overlooks_zeroes);
}
TEST_F(Simulation, FindsCorruptionIfAReplayOverlooksTrims) {
  expect_corruption(Sabotage::replay_overlooks_trims);
}
TEST_F(Simulation, FindsCorruptionIfKeptWritesMayOverlapInFlight) {
  expect_corruption(Sabotage::replay_lets_writes_overlap);
}
TEST_F(Simulation, FindsCorruptionIfAFailedWriteCutsKeptOnes) {
  expect_corruption(Sabotage::replay_cuts_beneath_failed_writes);
}
TEST_F(Simulation, FindsCorruptionIfAnIncompleteStoreIsReplayed) {
  expect_corruption(Sabotage::replay_denies_gaps);
}
TEST_F(Simulation, FindsCorruptionIfTheEpochIsStoredBeforeTheReplay) {
  expect_corruption(Sabotage::replay_stores_epoch_early);
}
TEST_F(Simulation, FindsCorruptionIfAReplayOverlooksOtherWriters) {
  expect_corruption(Sabotage::replay_over_other_writers);
}
TEST_F(Simulation, FindsCorruptionIfCopiesOutlastTheFlushOfTheirWrites) {
  expect_corruption(Sabotage::replay_keeps_its_own_ledger);
}
TEST_F(Simulation, FindsCorruptionIfARestartForgetsAFailedIdleFlush) {
  expect_corruption(Sabotage::stored_flush_error);
}
TEST_F(Simulation, FindsCorruptionIfACacheIsThoughtToOutlastItsMount) {
  expect_corruption(Sabotage::replay_after_remount);
}
TEST_F(Simulation, FindsCorruptionIfAMigrationLeavesWritesInTheCache) {
  expect_corruption(Sabotage::write_through_of_migration);
}
TEST_F(Simulation, FindsCorruptionIfASnapshotDoesNotWaitForAReplay) {
  expect_corruption(Sabotage::replay_before_snapshot);
}
TEST_F(Simulation, FindsAReplayThatGivesUpInAFullPool) {
  expect_violation(Sabotage::replay_waits_for_room, "blocked for no reason");
}
TEST_F(Simulation, FindsWritesThatFailInAFullPool) {
  expect_violation(Sabotage::wait_for_room, "failed for no reason");
}
TEST_F(Simulation, FindsCorruptionWithoutTheBlocklist) {
  expect_corruption(Sabotage::blocklist, run_gateway_scenario);
}
TEST_F(Simulation, FindsCorruptionIfEachGatewayHasItsOwnClaims) {
  expect_corruption(Sabotage::claims_across_gateways, run_gateway_scenario);
}
TEST_F(Simulation, FindsCorruptionIfARecordForgetsThatItsStorageWasReplaced) {
  expect_corruption(Sabotage::record_of_replacement);
}
TEST_F(Simulation, FindsCorruptionIfAMoveMissesAWriteBehindIt) {
  expect_corruption(Sabotage::tracking_of_move);
}
TEST_F(Simulation, FindsCorruptionIfAMoveSwitchesToAnUnflushedCopy) {
  expect_corruption(Sabotage::flush_of_move);
}
TEST_F(Simulation, FindsAHalfDoneRollbackThatIsForgotten) {
  expect_violation(Sabotage::mark_of_rollback, "half rolled back", run_command_scenario);
}
TEST_F(Simulation, FindsACommandThatChecksForUsersAndActsLater) {
  expect_violation(Sabotage::hold_on_new_users, "has taken it from a mapping",
                   run_command_scenario);
}
TEST_F(Simulation, FindsSnapshotsThatAreNotTakenUp) {
  expect_violation(Sabotage::survey_of_snapshots, "the disk has", run_command_scenario);
}
TEST_F(Simulation, FindsAConnectionThatIsHandedOverWithoutItsClaim) {
  expect_corruption(Sabotage::claim_of_handover, run_handover_scenario);
}
TEST_F(Simulation, FindsAConnectionThatGoesOnOverALostCache) {
  expect_corruption(Sabotage::cache_of_handover, run_handover_scenario);
}
TEST_F(Simulation, FindsAGhostOnAPathThatIsNotConfirmed) {
  expect_violation(Sabotage::confirmation_of_path, "has landed on a newer one", run_host_scenario);
}
TEST_F(Simulation, FindsAHostThatIsNotRemembered) {
  expect_corruption(Sabotage::memory_of_host, run_host_scenario);
}
TEST_F(Simulation, FindsAHostThatDoesNotNameItsDisk) {
  expect_corruption(Sabotage::key_of_host, run_host_scenario);
}
TEST_F(Simulation, FindsAHostWhoseUnflushedWritesAreNotMarked) {
  expect_corruption(Sabotage::mark_of_unflushed_host, run_host_scenario);
}
TEST_F(Simulation, FindsRequestsThatOutliveTheirDeadline) {
  expect_violation(Sabotage::deadline, "deadline");
}

}  // namespace
}  // namespace farblk::sim
