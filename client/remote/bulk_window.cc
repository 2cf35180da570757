#include "client/remote/bulk_window.h"

#include <algorithm>

namespace farblk {
namespace {

void add_to_mean(Duration& mean, Duration sample) {
  constexpr int kSamples = 16;
  mean = mean == Duration() ? sample : mean + (sample - mean) / kSamples;
}

}  // namespace

bool BulkWindow::is_open(TimePoint now) const {
  if (now >= std::min(small_request_at_, moved_at_) + kMemory) return true;
  // On a short link, a wider window shows no longer round trip, but keeps every CPU on the way
  // busy. Small requests that follow each other closely have someone waiting, and so come first.
  constexpr std::chrono::microseconds kShortLink{200}, kClosely{2000};
  const bool gives_way = shortest_round_trip_ < kShortLink && now < small_request_at_ + kClosely;
  return in_flight_ < (gives_way ? kNarrowest : window_);
}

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
    // It creeps up, in case the path or the disk has changed.
    shortest_round_trip_ = std::min(round_trip, shortest_round_trip_ + shortest_round_trip_ / 64);
    next_probe_ = now + kRoundTripsPerProbe * unqueued_round_trip_;
  }
  if (now > next_probe_) {
    window_ = kNarrowest;  // Until a transfer has travelled alone again.
  } else if (2 * round_trip_ > 3 * unqueued_round_trip_) {
    window_ = std::max(window_ - std::min(window_, step), kNarrowest);
  } else if (in_flight_ >= window_ &&
             4 * std::max(round_trip, round_trip_) <= 5 * unqueued_round_trip_) {
    // This transfer's own time counts too, since the mean lags many round trips of a narrow window.
    window_ += step;
  }
}

}  // namespace farblk
