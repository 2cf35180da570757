// The rules for writers that are there together, which the simulation's model cannot judge.
#include "daemon/volume/claims.h"

#include <gtest/gtest.h>

#include "core/text.h"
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

  void restart() { claims_.emplace(loop_, store_, "disk", "boot", kGrace).take_over(); }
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
    ClaimResult result{.error = EINPROGRESS};
    claims_->acquire(mapping.request, [&](const ClaimResult& given) { result = given; });
    mapping.ticket = result.ticket;
    if (result.error == 0 && mapping.request.claimant.kernel_mapping == 0) {
      mapping.request.generation = result.generation;
      mapping.request.has_written = true;
    }
    return result.error;
  }
  int override_block(Mapping& mapping) {
    mapping.request.generation.reset();
    return open(mapping);
  }
  void unmap(const Mapping& mapping) { claims_->detach(mapping.ticket, true); }
  void lose(const Mapping& mapping) { claims_->detach(mapping.ticket, false); }
  void release(const Mapping& evicted) {
    claims_->release_all();
    lose(evicted);
  }

  World world_{1};
  SimLoop loop_{world_};
  MemoryStore store_;
  std::optional<Claims> claims_;
};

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
  StateRecord record = store_.load("disk.claims").value();
  // Whatever std::hash gave, and then the checksum.
  record.set("writer.0.owner", "0123456789abcdef" + record.text("writer.0.owner").substr(16));
  record.set("writer.0.mapping", 0);
  store_.save("disk.claims", record);
  restart();
  EXPECT_EQ(open(other), EBUSY);
  EXPECT_EQ(open(mapping), 0);
}

}  // namespace
}  // namespace farblk::sim
