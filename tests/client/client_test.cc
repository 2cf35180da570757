// The client's pure parts: the kernel's syntax, and the histogram behind bench's percentiles.
#include <gtest/gtest.h>

#include "client/bench/histogram.h"
#include "client/kernel_syntax.h"

namespace farblk {
namespace {

int refusal_of(std::string_view line) {
  try {
    parse_map_device(line, {});
  } catch (const Error& error) {
    return error.code();
  }
  return 0;
}

TEST(MapDevice, AppliesThePortOnlyToKernelPathsThatFollowIt) {
  const MappingOptions options = parse_map_device(
      "sessname=s1 path=ip:192.0.2.2  dest_port=99 path=ip:2001:db8::1,ip:2001:db8::2 "
      "path=tcp://192.0.2.2:7 device_path=/dev/ram0 access_mode=migration nr_poll_queues=-1",
      {.checksum = true});
  EXPECT_EQ(options.session.paths,
            (std::vector<std::string>{"ip:192.0.2.2", "rdma://[2001:db8::2]:99?src=2001:db8::1",
                                      "tcp://192.0.2.2:7"}));
  EXPECT_EQ(options.destination_port, 99);
  EXPECT_EQ(options.export_name, "/dev/ram0");
  EXPECT_EQ(options.mode, AccessMode::migration);
  EXPECT_EQ(options.device, "auto");
  EXPECT_TRUE(options.session.checksum);
}

TEST(MapDevice, RefusesWithTheKernelsErrors) {
  const std::string good = "sessname=s device_path=d ";
  EXPECT_EQ(refusal_of(good), 0);
  EXPECT_EQ(refusal_of(good + "path=192.0.2.1"), EPROTONOSUPPORT);
  for (const std::string& line :
       {std::string("sessname=s"), std::string("device_path=d"), good + "sessname=a.b",
        good + "access_mode=wr", good + "dest_port=65536", good + "path=", good + "path",
        good + "colour=red", good + "device=auto nbd=nbd://localhost",
        good + "device_path=" + std::string(255, 'x')}) {
    EXPECT_EQ(refusal_of(line), EINVAL) << line;
  }
}

TEST(Histogram, GivesPercentilesWithinTwoPercentAtEveryScale) {
  for (const std::uint64_t unit : {1ULL, 37ULL, 1'000'003ULL, 1ULL << 50}) {
    Histogram histogram;
    for (std::uint64_t i = 1; i <= 1000; ++i) histogram.add(i * unit);
    EXPECT_EQ(histogram.max(), 1000 * unit);
    for (const double fraction : {0.001, 0.5, 0.99, 1.0}) {
      const double exact = fraction * 1000 * static_cast<double>(unit);
      EXPECT_NEAR(static_cast<double>(histogram.percentile(fraction)), exact, exact * 0.02);
    }
  }
}

TEST(Histogram, TakesTheExtremes) {
  Histogram histogram;
  EXPECT_EQ(histogram.percentile(0.5), 0);
  histogram.add(0);
  histogram.add(UINT64_MAX);
  EXPECT_EQ(histogram.percentile(0.5), 0);
  EXPECT_GT(histogram.percentile(1), UINT64_MAX / 100 * 98);
}

}  // namespace
}  // namespace farblk
