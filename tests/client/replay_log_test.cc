#include "client/remote/replay_log.h"

#include <gtest/gtest.h>

namespace farblk {
namespace {

// The unflushed writes lie at the far end of the store, where a shrink would begin.
TEST(ReplayStore, GivesBackNoMemoryThatHoldsAnUnflushedWrite) {
  constexpr std::size_t kLength = 1 << 20;
  constexpr int kWrites = 12;
  ReplayStore store(16 * kLength, false, [] {});
  store.set_mode(ReplayStore::Mode::keeping);
  std::vector<std::byte> data(kLength, std::byte{7});
  Io io;
  io.kind = IoKind::write;
  io.length = kLength;
  io.data = data.data();
  ReplayStore::FlushMark all_but_the_last;
  for (int number = 0; number < kWrites; ++number) {
    all_but_the_last = store.before_flush();
    io.offset = number * kLength;
    ASSERT_TRUE(store.keep(io, store.era()));
  }
  store.after_flush(all_but_the_last);
  store.shrink();
  store.shrink();

  std::vector<std::byte> replayed(kLength);
  ASSERT_TRUE(store.begin_replay());
  ASSERT_TRUE(store.next_to_replay(io, replayed));
  EXPECT_EQ(io.offset, (kWrites - 1) * kLength);
  EXPECT_TRUE(replayed == data);
  EXPECT_FALSE(store.next_to_replay(io, replayed));
}

}  // namespace
}  // namespace farblk
