#include "client/remote/bulk_window.h"

#include <algorithm>

namespace farblk {
namespace {

void add_to_mean(Duration& mean, Duration sample) {
  constexpr int kSamples = 16;
  mean = mean == Duration() ? sample : mean + (sample - mean) / kSamples;
}

}  // namespace

bool BulkWindow::on_sent(std::uint64_t bytes) {
  return std::exchange(in_flight_, in_flight_ + bytes) < kNarrowest;
}

void BulkWindow::on_answered(std::uint64_t bytes, Duration round_trip, bool had_no_queue) {
  add_to_mean(round_trip_, round_trip);
  if (had_no_queue) add_to_mean(unqueued_round_trip_, round_trip);
  if (2 * round_trip_ > 3 * unqueued_round_trip_) {
    window_ = std::max(window_ - std::min(window_, bytes / 2), kNarrowest);
  } else if (in_flight_ >= window_) {
    window_ += bytes / 2;
  }
  in_flight_ -= bytes;
}

}  // namespace farblk
