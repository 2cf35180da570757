// The window in front of a link that serves its requests in line.
#include "client/remote/bulk_window.h"

#include <gtest/gtest.h>

#include <deque>

namespace farblk {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kPiece = 128 << 10;
constexpr std::size_t kSlots = 128;

// How many pieces are in flight in the end. Each takes 100 microseconds of the link's time.
std::size_t pieces_in_flight(Duration delay, bool has_small_requests) {
  struct Piece {
    BulkWindow::Transfer transfer;
    TimePoint answered_at;
  };
  BulkWindow window;
  std::deque<Piece> pieces;
  TimePoint now{1h};
  TimePoint link_free_at = now;
  for (int answers = 0; answers < 5000; ++answers) {
    if (has_small_requests) window.on_small_request(now);
    while (pieces.size() < kSlots && window.is_open(now)) {
      link_free_at = std::max(link_free_at, now) + 100us;
      pieces.push_back({window.on_sent(kPiece, now), link_free_at + delay});
    }
    now = pieces.front().answered_at;
    window.on_ended(pieces.front().transfer, true, now);
    pieces.pop_front();
  }
  return pieces.size() + 1;
}

TEST(BulkWindow, HoldsNothingBackWithoutSmallRequests) {
  EXPECT_EQ(pieces_in_flight(50us, false), kSlots);
}

TEST(BulkWindow, KeepsTheLineShortOnAShortLink) { EXPECT_LE(pieces_in_flight(200us, true), 5U); }

TEST(BulkWindow, GivesWayOnAVeryShortLink) { EXPECT_EQ(pieces_in_flight(50us, true), 1U); }

TEST(BulkWindow, StillFillsALongLink) {
  const std::size_t pieces = pieces_in_flight(4ms, true);  // 41 fill it.
  EXPECT_GE(pieces, 41U);
  // It narrows from half as many again, and learns of that a round trip's growth too late.
  EXPECT_LE(pieces, 41 * 1.5 * 1.5);
}

TEST(BulkWindow, OpensFullyOnALinkThatIsSlowerThanItsMemory) {
  EXPECT_EQ(pieces_in_flight(3 * BulkWindow::kMemory, true), kSlots);
}

TEST(BulkWindow, GoesOnPastATransferThatIsStuck) {
  BulkWindow window;
  TimePoint now{1h};
  window.on_small_request(now);
  const auto stuck = window.on_sent(kPiece, now);
  EXPECT_FALSE(window.is_open(now));
  now += BulkWindow::kMemory;
  window.on_small_request(now);
  ASSERT_TRUE(window.is_open(now));
  window.on_ended(window.on_sent(kPiece, now), false, now);
  EXPECT_TRUE(window.is_open(now));
  window.on_ended(stuck, false, now);
  EXPECT_TRUE(window.is_open(now));
}

}  // namespace
}  // namespace farblk
