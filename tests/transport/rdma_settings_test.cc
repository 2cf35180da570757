// What an RDMA link decides before it touches an adapter, for fabrics that Soft-RoCE cannot play.
#include <gtest/gtest.h>

#include "transport/rdma/port.h"

namespace farblk::rdma {
namespace {

using namespace std::chrono_literals;

FabricOptions options_in(const std::string& query) {
  return FabricOptions::of(Uri::parse("verbs://host?" + query));
}

Uuid infiniband_gid(int subnet, int port) {
  Uuid gid{std::byte{0xFE}, std::byte{0x80}};
  gid[7] = std::byte(subnet);
  gid[15] = std::byte(port);
  return gid;
}

TEST(FabricOptions, AreNumbersInEitherBase) {
  const FabricOptions options = options_in("tos=0x6a&sl=3&pkey=0x8001&mtu=1024");
  EXPECT_EQ(options.applied_to({.ack_timeout = 9}), (verbs_exchange::Traffic{106, 3, 9, 0x8001}));
  EXPECT_EQ(options.mtu, 1024U);
}

TEST(FabricOptions, AnAckTimeoutIsACodeOrATimeRoundedUp) {
  EXPECT_EQ(options_in("ack-timeout=14").ack_timeout, 14);
  EXPECT_EQ(options_in("ack-timeout=67ms").ack_timeout, 14);
  EXPECT_EQ(options_in("ack-timeout=68ms").ack_timeout, 15);
  EXPECT_EQ(options_in("ack-timeout=4s").ack_timeout, 20);
}

TEST(FabricOptions, BadValuesAreRefused) {
  for (const char* query :
       {"tos=256", "tos", "tos=-1", "sl=16", "pkey=0", "pkey=0x8000", "pkey=0x18001", "mtu=1500",
        "mtu=8192", "ack-timeout=0", "ack-timeout=32", "ack-timeout=0.5", "ack-timeout=0s",
        "ack-timeout=s"}) {
    EXPECT_THROW(options_in(query), Error) << query;
  }
}

TEST(FabricOptions, TheDefaultAckTimeoutOutlastsThePathTimeoutAndFitsInItFourTimes) {
  for (Duration timeout = 300ms; timeout < 1h; timeout = timeout * 9 / 8) {
    const Duration ack = time_of_ack_timeout(ack_timeout_for(timeout));
    EXPECT_GE(8 * ack, timeout);
    EXPECT_LE(4 * ack, timeout);
  }
}

TEST(InfiniBand, APathTakesThePortOfItsInterface) {
  const std::vector<Port> ports{{.device = "a", .number = 1, .gid = infiniband_gid(0, 1)},
                                {.device = "b", .number = 1, .gid = infiniband_gid(5, 2)}};
  const LocalEnd second{"192.0.2.1", infiniband_gid(0, 2)};
  EXPECT_EQ(best_port(ports, Uri::parse("verbs://host"), second).device, "b");
  EXPECT_EQ(best_port(ports, Uri::parse("verbs://host?dev=a"), second).device, "a");
  EXPECT_EQ(best_port(ports, Uri::parse("verbs://host"), {"192.0.2.1"}).device, "a");
}

TEST(InfiniBand, ARouteIsGlobalIfEitherPortNeedsThatOrTheSubnetsDiffer) {
  const auto is_global = [](bool we_need_it, bool they_need_it, int their_subnet) {
    const Port port{.gid = infiniband_gid(0, 1), .lid = 1, .needs_global_route = we_need_it};
    const verbs_exchange::QueueAddress remote{
        .lid = 2, .gid = infiniband_gid(their_subnet, 2), .needs_global_route = they_need_it};
    return route_to(remote, port, {}).is_global != 0;
  };
  EXPECT_FALSE(is_global(false, false, 0));
  EXPECT_TRUE(is_global(true, false, 0));
  EXPECT_TRUE(is_global(false, true, 0));
  EXPECT_TRUE(is_global(false, false, 1));
}

}  // namespace
}  // namespace farblk::rdma
