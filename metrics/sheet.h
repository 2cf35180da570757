// The metrics of one moment. Names get the prefix "farblk_", and label values are made printable.
#pragma once

#include <prometheus/metric_family.h>

#include <map>

#include "block/filters/disk_meter.h"

namespace farblk {

using MetricLabels = std::vector<prometheus::ClientMetric::Label>;

class MetricSheet {
 public:
  template <class Number>
  void gauge(const char* name, const char* help, const MetricLabels& labels, Number value) {
    add(name, help, prometheus::MetricType::Gauge, labels).gauge.value = static_cast<double>(value);
  }
  template <class Number>
  void counter(const char* name, const char* help, const MetricLabels& labels, Number value) {
    add(name, help, prometheus::MetricType::Counter, labels).counter.value =
        static_cast<double>(value);
  }
  void latency(const char* name, const char* help, const MetricLabels& labels,
               const KindCounters<std::uint64_t>& counters);

  std::string text() &&;

 private:
  prometheus::ClientMetric& add(const std::string& name, const char* help,
                                prometheus::MetricType type, MetricLabels labels);

  std::map<std::string, prometheus::MetricFamily> families_;
};

// Only these have histograms, which are large.
constexpr bool has_latency_metric(IoKind kind) { return kind <= IoKind::flush; }

}  // namespace farblk
