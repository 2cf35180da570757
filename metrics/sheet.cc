#include "metrics/sheet.h"

#include <prometheus/text_serializer.h>

#include <cmath>
#include <limits>

#include "core/text.h"

namespace farblk {

void MetricSheet::latency(const char* name, const char* help, const MetricLabels& labels,
                          const KindCounters<std::uint64_t>& counters) {
  auto& histogram = add(name, help, prometheus::MetricType::Histogram, labels).histogram;
  histogram.sample_sum = static_cast<double>(counters.nanoseconds) * 1e-9;
  for (int exponent = 0; const std::uint64_t count : counters.latencies) {
    histogram.sample_count += count;
    histogram.bucket.push_back({histogram.sample_count, std::ldexp(1e-6, exponent++)});
  }
  histogram.bucket.back().upper_bound = std::numeric_limits<double>::infinity();
}

std::string MetricSheet::text() && {
  std::vector<prometheus::MetricFamily> all;
  all.reserve(families_.size());
  for (auto& [name, family] : families_) all.push_back(std::move(family));
  return prometheus::TextSerializer().Serialize(all);
}

prometheus::ClientMetric& MetricSheet::add(const std::string& name, const char* help,
                                           prometheus::MetricType type, MetricLabels labels) {
  for (auto& label : labels) label.value = printable(label.value);
  auto& family = families_.try_emplace(name, prometheus::MetricFamily{"farblk_" + name, help, type})
                     .first->second;
  return family.metric.emplace_back(prometheus::ClientMetric{.label = std::move(labels)});
}

}  // namespace farblk
