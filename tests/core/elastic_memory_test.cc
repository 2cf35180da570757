#include "core/elastic_memory.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "core/memory.h"

namespace farblk {
namespace {

bool is_resident(Bytes bytes) {
  std::vector<unsigned char> pages(bytes.size() / getpagesize());
  return mincore(bytes.data(), bytes.size(), pages.data()) == 0 &&
         std::ranges::all_of(pages, [](unsigned char page) { return (page & 1) != 0; });
}

TEST(ElasticMemory, HasWhatWasReachedAndGivesBackOnlyWhatIsUnused) {
  constexpr std::size_t kAll = 16 << 20, kInUse = 3 << 20;
  const Region region(kAll);
  const Bytes bytes = region.bytes();
  ElasticMemory memory(bytes);
  for (int round = 0; round < 2; ++round) {
    EXPECT_FALSE(is_resident(bytes.last(kAll / 4)));
    while (!memory.reach(kAll)) std::this_thread::yield();
    EXPECT_TRUE(is_resident(bytes)) << "a thread that used it now would have to allocate";
    std::ranges::fill(bytes, std::byte{1});
    memory.shrink(0);
    EXPECT_EQ(bytes.back(), std::byte{1}) << "it was needed since the last call";
    memory.shrink(kInUse);
    EXPECT_EQ(std::ranges::count(bytes.first(kInUse), std::byte{1}), kInUse);
  }
}

}  // namespace
}  // namespace farblk
