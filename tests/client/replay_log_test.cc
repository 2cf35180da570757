#include "client/remote/replay_log.h"

#include <gtest/gtest.h>

namespace farblk {
namespace {

// The unflushed writes lie at the far end of the log, where a shrink would begin.
TEST(ReplayLog, GivesBackNoMemoryThatHoldsAnUnflushedWrite) {
  constexpr std::size_t kLength = 1 << 20;
  constexpr int kWrites = 12;
  ReplayLog copies(16 * kLength, false, [] {});
  copies.set_mode(ReplayLog::Mode::keeping);
  std::vector<std::byte> data(kLength, std::byte{7});
  Io io;
  io.kind = IoKind::write;
  io.length = kLength;
  io.data = data.data();
  ReplayLog::FlushMark all_but_the_last;
  for (int number = 0; number < kWrites; ++number) {
    all_but_the_last = copies.before_flush();
    io.offset = number * kLength;
    ASSERT_TRUE(copies.keep(io, copies.era()));
  }
  copies.after_flush(all_but_the_last);
  copies.shrink();
  copies.shrink();

  std::vector<std::byte> replayed(kLength);
  ASSERT_TRUE(copies.begin_replay());
  ASSERT_TRUE(copies.next_to_replay(io, replayed));
  EXPECT_EQ(io.offset, (kWrites - 1) * kLength);
  EXPECT_TRUE(replayed == data);
  EXPECT_FALSE(copies.next_to_replay(io, replayed));
}

}  // namespace
}  // namespace farblk
