#include "client/remote/bulk_window.h"

#include <algorithm>

namespace farblk {
namespace {

void add_to_mean(Duration& mean, Duration sample) {
  constexpr int kSamples = 16;
  mean = mean == Duration() ? sample : mean + (sample - mean) / kSamples;
}

}  // namespace

BulkWindow::Transfer BulkWindow::on_sent(std::uint64_t bytes, TimePoint now) {
  if (now >= std::exchange(moved_at_, now) + kMemory) {
    counts_from_ = now;
    in_flight_ = 0;
  }
  return {bytes, now, std::exchange(in_flight_, in_flight_ + bytes) < kNarrowest};
}

void BulkWindow::on_ended(const Transfer& transfer, bool has_succeeded, TimePoint now) {
  moved_at_ = now;
  if (has_succeeded) adjust(transfer, now);
  if (transfer.sent_at >= counts_from_) in_flight_ -= transfer.bytes;
}

void BulkWindow::adjust(const Transfer& transfer, TimePoint now) {
  constexpr int kRoundTripsPerProbe = 256;
  const Duration round_trip = now - transfer.sent_at;
  const std::uint64_t step = transfer.bytes / 2;
  add_to_mean(round_trip_, round_trip);
  // Those behind it count too: they are sent in the same call, and answers are gathered.
  if (transfer.had_no_queue && in_flight_ < kNarrowest + transfer.bytes) {
    add_to_mean(unqueued_round_trip_, round_trip);
    next_probe_ = now + kRoundTripsPerProbe * unqueued_round_trip_;
  }
  if (now > next_probe_) {
    window_ = kNarrowest;  // Until a transfer has travelled alone again.
  } else if (2 * round_trip_ > 3 * unqueued_round_trip_) {
    window_ = std::max(window_ - std::min(window_, step), kNarrowest);
  } else if (in_flight_ >= window_ && 4 * std::max(round_trip, round_trip_) <= 5 * unqueued_round_trip_) {
    // This transfer's own time counts too, since the mean lags many round trips of a narrow window.
    window_ += step;
  }
}

}  // namespace farblk
