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
    TimePoint sent_at, answered_at;
    bool had_no_queue;
  };
  BulkWindow window;
  std::deque<Piece> pieces;
  TimePoint now{1h};
  TimePoint link_free_at = now;
  for (int answers = 0; answers < 5000; ++answers) {
    if (has_small_requests) window.on_small_request(now);
    while (pieces.size() < kSlots && window.is_open(now)) {
      link_free_at = std::max(link_free_at, now) + 100us;
      pieces.push_back({now, link_free_at + delay, window.on_sent(kPiece)});
    }
    now = pieces.front().answered_at;
    window.on_answered(kPiece, now - pieces.front().sent_at, pieces.front().had_no_queue);
    pieces.pop_front();
  }
  return pieces.size() + 1;
}

TEST(BulkWindow, HoldsNothingBackWithoutSmallRequests) {
  EXPECT_EQ(pieces_in_flight(50us, false), kSlots);
}

TEST(BulkWindow, KeepsTheLineShortOnAShortLink) { EXPECT_LE(pieces_in_flight(50us, true), 4U); }

TEST(BulkWindow, StillFillsALongLink) {
  const std::size_t pieces = pieces_in_flight(4ms, true);  // 41 fill it.
  EXPECT_GE(pieces, 41U);
  // It narrows from half as many again, and learns of that a round trip's growth too late.
  EXPECT_LE(pieces, 41 * 1.5 * 1.5);
}

}  // namespace
}  // namespace farblk
