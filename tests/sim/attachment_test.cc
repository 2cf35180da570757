// Orders of events at an attachment that the stories seldom or never meet.
#include <gtest/gtest.h>

#include "daemon/volume/kernel_claimant.h"
#include "tests/sim/server.h"

namespace farblk::sim {
namespace {

class AttachmentRules : public testing::Test {
 protected:
  AttachmentRules() {
    site_.put("/disk", [this] { return make_storage(world_, hardware_, medium_, medium_.id); });
    server_.emplace(world_, network_, site_,
                    SimServer::Options{.exports = {sim_export("disk", "/disk")}});
  }

  void pass_a_moment() {
    world_.run_until([] { return false; }, kSimGrace / 10);
  }

  std::shared_ptr<Attachment> attach(const Claimant& claimant) {  // Null if it is denied.
    const auto result = std::make_shared<std::shared_ptr<Attachment>>();
    server_->exports().attachments().attach(
        "disk", {.peers = {Peer()}, .use = Intent::Use::write, .claimant = claimant},
        [result](const std::shared_ptr<Attachment>& given, const Denial&) { *result = given; });
    pass_a_moment();
    return std::move(*result);
  }

  std::shared_ptr<GatedDisk> open(Attachment& attachment) {
    return attachment.open(server_->worker(),
                           {[] { return std::vector{Peer()}; },
                            [this](Attachment::News news, GatedDisk&) { heard_ = news; }});
  }

  World world_{1};
  SimNetwork network_{world_};
  Hardware hardware_;
  Medium medium_{.id = "disk"};
  Site site_{world_};
  std::optional<SimServer> server_;
  std::optional<Attachment::News> heard_;
};

TEST_F(AttachmentRules, AKernelClientKeepsItsClaimIfItLosesItsSessionWhileItReopens) {
  const Claimant kernel{.owner = kernel_owner("host", "disk"),
                        .session = "host",
                        .kernel_mapping = kernel_mapping(world_.uuid(), "disk")};
  open(*attach(kernel));
  pass_a_moment();
  ASSERT_NE(attach(kernel), nullptr);
  pass_a_moment();
  EXPECT_EQ(attach({.owner = world_.uuid(), .run = 1}), nullptr);
}

TEST_F(AttachmentRules, AUserHearsOfAWithdrawalThatWasTakenBackTooLate) {
  const auto attachment = attach({.owner = world_.uuid(), .run = 1});
  const auto view = open(*attachment);
  const ExportEntry entry = *server_->exports().table().named("disk");
  server_->control().turn([&] {
    server_->exports().install({}, [] {});
    server_->exports().install({.named = {{"disk", entry}}}, [] {});
  });
  pass_a_moment();
  EXPECT_EQ(heard_, Attachment::News::withdrawn);
}

}  // namespace
}  // namespace farblk::sim
