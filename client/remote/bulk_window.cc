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
  if (has_succeeded) adjust(transfer, now - transfer.sent_at);
  if (transfer.sent_at >= counts_from_) in_flight_ -= transfer.bytes;
}

void BulkWindow::adjust(const Transfer& transfer, Duration round_trip) {
  const std::uint64_t step = transfer.bytes / 2;
  add_to_mean(round_trip_, round_trip);
  if (transfer.had_no_queue) add_to_mean(unqueued_round_trip_, round_trip);
  if (2 * round_trip_ > 3 * unqueued_round_trip_) {
    window_ = std::max(window_ - std::min(window_, step), kNarrowest);
  } else if (in_flight_ >= window_) {
    window_ += step;
  }
}

}  // namespace farblk
