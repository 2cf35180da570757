// The rules for writers that are there together, which the simulation's model cannot judge.
#include "daemon/volume/claims.h"

#include <gtest/gtest.h>

#include "core/text.h"
#include "daemon/targets/rnbd/rnbd_translation.h"
#include "daemon/volume/kernel_claimant.h"
#include "tests/sim/medium.h"

namespace farblk::sim {
namespace {

class ClaimRules : public testing::Test {
 protected:
  static constexpr Duration kGrace = 15s;

  struct Mapping {
    ClaimRequest request;
    std::uint64_t ticket = 0;
  };

  ClaimRules() { restart(); }

  void let_store_finish() {
    world_.run_until([&] { return !claims_ || !claims_->is_storing(); }, 10s);
  }
  void restart() {
    let_store_finish();
    const auto stored = files_->load("disk.claims");
    claims_.reset();
    claims_.emplace(loop_, record_.emplace(loop_, files_, "disk", true), "boot", kGrace, stored)
        .take_over(stored, world_.now());
  }
  void let_grace_pass() {
    world_.run_until([] { return false; }, 2 * kGrace);
  }

  Mapping writer(ClaimRequest request = {}) {
    request.claimant = {.owner = world_.uuid(), .run = 1};
    return {std::move(request)};
  }
  Mapping kernel(ClaimRequest request = {}) {
    request.claimant = {.owner = kernel_owner("host", "disk"),
                        .session = "host",
                        .kernel_mapping = kernel_mapping(world_.uuid(), "disk")};
    return {std::move(request)};
  }

  // Opens it, or resumes as a client does if it has been open before.
  int open(Mapping& mapping) {
    const auto answer = std::make_shared<std::optional<ClaimResult>>();
    claims_->acquire(mapping.request, [answer](const ClaimResult& given) { *answer = given; });
    let_store_finish();
    if (!*answer) return EINPROGRESS;
    const ClaimResult& result = **answer;
    mapping.ticket = result.ticket;
    if (!result.denial && mapping.request.claimant.kernel_mapping == 0) {
      mapping.request.generation = result.generation;
      mapping.request.has_written = true;
    }
    return result.denial ? open_reply_for(*result.denial).error : 0;
  }
  int override_block(Mapping& mapping) {
    mapping.request.generation.reset();
    return open(mapping);
  }
  void unmap(const Mapping& mapping) { claims_->detach(mapping.ticket, true); }
  void lose(const Mapping& mapping) { claims_->detach(mapping.ticket, false); }
  void release(const Mapping& evicted) {
    claims_->release_all([](const Error*) {});
    lose(evicted);
  }

  World world_{1};
  SimLoop loop_{world_};
  std::shared_ptr<MemoryFiles> files_ = std::make_shared<MemoryFiles>();
  std::optional<VolumeRecord> record_;
  std::optional<Claims> claims_;
};

// Every pair of a first writer and a newcomer, in every state that the first can be in.
TEST_F(ClaimRules, WhoMayFollowWhom) {
  enum class First : std::uint8_t { attached, in_grace, past_grace, unmapped, released };
  const ClaimRequest alone, sharer{.shared = true}, migration{.migration = true},
      nbd{.transient = true};
  struct Row {
    const ClaimRequest* first;
    First state;
    std::array<int, 4> newcomer;  // As alone, sharer, migration and nbd.
    int first_returns;            // After a newcomer that writes alone has tried, and left.
  };
  const std::vector<Row> table{
      {&alone, First::attached, {EBUSY, EBUSY, 0, EBUSY}, 0},
      {&alone, First::in_grace, {EBUSY, EBUSY, 0, EBUSY}, 0},
      {&alone, First::past_grace, {0, 0, 0, 0}, ESTALE},
      {&alone, First::unmapped, {0, 0, 0, 0}, ESTALE},
      {&alone, First::released, {0, 0, 0, 0}, ESTALE},
      {&migration, First::attached, {EBUSY, EBUSY, 0, EBUSY}, 0},
      {&migration, First::in_grace, {EBUSY, EBUSY, 0, EBUSY}, 0},
      {&migration, First::past_grace, {0, 0, 0, 0}, ESTALE},
      {&sharer, First::attached, {EBUSY, 0, EBUSY, EBUSY}, 0},
      {&sharer, First::in_grace, {0, 0, 0, 0}, ESTALE},
      {&sharer, First::released, {0, 0, 0, 0}, ESTALE},
  };
  const std::array kinds{&alone, &sharer, &migration, &nbd};
  for (std::size_t index = 0; index < table.size() * kinds.size() * 2; ++index) {
    const Row& row = table[index / 2 / kinds.size()];
    const std::size_t kind = index / 2 % kinds.size();
    // A restart in between changes nothing, except that it detaches.
    const bool restarts = index % 2 == 1 && row.state != First::attached;
    SCOPED_TRACE(testing::Message() << "row " << &row - table.data() << ", newcomer " << kind
                                    << ", restart " << restarts);
    let_store_finish();
    files_->remove("disk.claims");
    restart();
    Mapping first = writer(*row.first), newcomer = writer(*kinds[kind]);
    ASSERT_EQ(open(first), 0);
    if (row.state == First::in_grace || row.state == First::past_grace) lose(first);
    if (row.state == First::past_grace) let_grace_pass();
    if (row.state == First::unmapped) unmap(first);
    if (row.state == First::released) release(first);
    if (restarts) restart();
    EXPECT_EQ(open(newcomer), row.newcomer[kind]);
    if (kind != 0) continue;
    unmap(newcomer);
    if (row.state == First::attached) lose(first);
    EXPECT_EQ(open(first), row.first_returns);
  }
}

TEST_F(ClaimRules, AClaimThatCannotBeStoredCostsNobodyTheirPlace) {
  Mapping owner = writer(), rival = writer();
  ASSERT_EQ(open(owner), 0);
  lose(owner);
  let_grace_pass();
  files_->is_full = true;
  EXPECT_EQ(open(rival), EAGAIN);
  EXPECT_EQ(open(owner), EAGAIN);
  files_->is_full = false;
  EXPECT_EQ(open(owner), 0);
}

TEST_F(ClaimRules, AReconnectThatChangesNothingNeedsNoStore) {
  Mapping owner = writer();
  ASSERT_EQ(open(owner), 0);
  files_->is_full = true;
  lose(owner);
  EXPECT_EQ(open(owner), 0);
  restart();
  EXPECT_EQ(open(owner), 0);
}

TEST_F(ClaimRules, SharersJoinOnlyEachOther) {
  Mapping alone = writer(), first = writer({.shared = true}), second = writer({.shared = true});
  Mapping migration = writer({.migration = true});
  ASSERT_EQ(open(alone), 0);
  EXPECT_EQ(open(first), EBUSY);
  lose(alone);
  EXPECT_EQ(open(first), EBUSY);
  let_grace_pass();
  EXPECT_EQ(open(first), 0);
  EXPECT_EQ(open(migration), EBUSY);
  EXPECT_EQ(open(second), 0);
  EXPECT_EQ(open(alone), ESTALE);
  EXPECT_EQ(override_block(alone), EBUSY);
  restart();
  EXPECT_EQ(open(second), 0);
  EXPECT_EQ(open(first), 0);
}

TEST_F(ClaimRules, ASharerDoesNotResumeAfterAnExclusiveWriter) {
  Mapping sharer = writer({.shared = true}), newcomer = writer({.shared = true});
  Mapping nbd_client = writer({.transient = true});
  ASSERT_EQ(open(sharer), 0);
  lose(sharer);
  ASSERT_EQ(open(nbd_client), 0);
  restart();
  EXPECT_EQ(open(sharer), ESTALE);
  EXPECT_EQ(open(newcomer), 0);
  EXPECT_EQ(open(sharer), ESTALE);
}

TEST_F(ClaimRules, AWriterWhoseExportBecomesSharedResumes) {
  Mapping mapping = writer();
  ASSERT_EQ(open(mapping), 0);
  restart();
  mapping.request.shared = true;
  EXPECT_EQ(open(mapping), 0);
  restart();
  EXPECT_EQ(open(mapping), 0);
}

TEST_F(ClaimRules, AMigrationReturnsToItsSourceButToNobodyElse) {
  Mapping source = writer(), target = writer({.migration = true}), stranger = writer();
  ASSERT_EQ(open(source), 0);
  ASSERT_EQ(open(target), 0);
  lose(target);
  let_grace_pass();
  EXPECT_EQ(open(target), 0);

  unmap(source);
  lose(target);
  let_grace_pass();
  ASSERT_EQ(open(stranger), 0);
  EXPECT_EQ(open(target), ESTALE);
  EXPECT_EQ(override_block(target), EBUSY);
}

TEST_F(ClaimRules, ASourceOnASyncExportOutlastsAnOutageUnlessItsTargetHasReturned) {
  for (const bool target_returns : {false, true}) {
    Mapping source = writer({.has_flushed_all = true, .is_durable = true});
    Mapping target = writer({.migration = true, .has_flushed_all = true, .is_durable = true});
    ASSERT_EQ(open(source), 0);
    ASSERT_EQ(open(target), 0);
    lose(target);
    let_grace_pass();
    if (target_returns) {
      ASSERT_EQ(open(target), 0);
    }
    restart();
    let_grace_pass();
    EXPECT_EQ(open(source), target_returns ? ESTALE : 0);
    unmap(source);
  }
}

TEST_F(ClaimRules, AFinishedMigrationCanBeTheSourceOfTheNext) {
  Mapping first = writer({.migration = true}), second = writer({.migration = true});
  ASSERT_EQ(open(first), 0);
  ASSERT_EQ(open(second), 0);
  lose(first);
  let_grace_pass();
  EXPECT_EQ(open(first), ESTALE);
  EXPECT_EQ(override_block(first), EBUSY);
}

TEST_F(ClaimRules, AReleasedClaimStaysReleasedForEveryKindOfMapping) {
  for (const ClaimRequest& kind :
       {ClaimRequest(), ClaimRequest{.migration = true}, ClaimRequest{.shared = true}}) {
    for (Mapping mapping : {writer(kind), kernel(kind)}) {
      ASSERT_EQ(open(mapping), 0);
      release(mapping);
      EXPECT_EQ(open(mapping), ESTALE);
      restart();
      EXPECT_EQ(open(mapping), ESTALE);
    }
  }
}

TEST_F(ClaimRules, AKernelClientResumesUnlessAnotherHasWritten) {
  Mapping mapping = kernel(), other = writer();
  ASSERT_EQ(open(mapping), 0);
  restart();
  let_grace_pass();
  EXPECT_EQ(open(mapping), 0);

  unmap(mapping);
  ASSERT_EQ(open(other), 0);
  unmap(other);
  EXPECT_EQ(open(mapping), 0) << "mapped anew in the same session";

  lose(mapping);
  let_grace_pass();
  ASSERT_EQ(override_block(other), 0);
  unmap(other);
  EXPECT_EQ(open(mapping), ESTALE);
  Mapping in_new_session = kernel();
  EXPECT_EQ(open(in_new_session), 0);
}

TEST_F(ClaimRules, AKernelClientsOwnerIsTheSameInEveryBuild) {
  EXPECT_EQ(to_hex(kernel_owner("host", "disk")), "3b5496d30deb7b3a483342b400000000");
}

TEST_F(ClaimRules, AKernelClientKeepsAClaimThatTheFirstReleaseStored) {
  Mapping mapping = kernel(), other = writer();
  ASSERT_EQ(open(mapping), 0);
  StateRecord record = files_->load("disk.claims").value();
  // Whatever std::hash gave, and then the checksum.
  record.set("writer.0.owner", "0123456789abcdef" + record.text("writer.0.owner").substr(16));
  record.set("writer.0.mapping", 0);
  files_->save("disk.claims", record);
  restart();
  EXPECT_EQ(open(other), EBUSY);
  EXPECT_EQ(open(mapping), 0);
}

}  // namespace
}  // namespace farblk::sim
