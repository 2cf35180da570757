#include "core/log_folding.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/text.h"

namespace farblk::log {
namespace {

constexpr std::array kSummaryIntervals{std::chrono::seconds(10), std::chrono::seconds(60),
                                       std::chrono::seconds(600), std::chrono::seconds(3600)};
constexpr std::chrono::minutes kEndOfComplaint{10};  // After so much quiet, it is news again.
constexpr std::size_t kLongestSummary = 1000;
constexpr std::string_view kDecimalDigits = "0123456789";

bool is_figure(std::string_view word) {
  const std::size_t end = word.find_last_not_of(",.;:)") + 1;
  const std::string_view core = word.substr(0, end).substr(word.starts_with('(') ? 1 : 0);
  return !core.empty() && core.find_first_not_of("0123456789.") == std::string_view::npos &&
         std::ranges::count(core, '.') < 2;
}

// The port in a URI was chosen by someone, and tells one path from another.
std::string_view without_peer_port(std::string_view word) {
  const std::string_view address = word.substr(0, word.find_last_not_of(",.;:)") + 1);
  const std::size_t colon = address.find_last_not_of(kDecimalDigits);
  if (colon == std::string_view::npos || address[colon] != ':' ||
      word.find("://") != std::string_view::npos) {
    return word;
  }
  const std::string_view host = address.substr(0, colon);
  return host.ends_with(']') || std::ranges::count(host, '.') == 3 ? host : word;
}

// A line names its subject before the first colon, so a number there is a name.
std::string pattern_of_repeats(std::string_view text) {
  std::string pattern;
  bool is_subject = true;
  for (const std::string_view word : split(text, ' ')) {
    pattern.append(!is_subject && is_figure(word) ? "#" : without_peer_port(word)).push_back(' ');
    is_subject = is_subject && !word.ends_with(':');
  }
  return pattern;
}

std::string pattern_of_family(std::string_view text) {
  std::string pattern;
  for (const std::string_view word : split(text, ' ')) {
    const bool has_digit = word.find_first_of(kDecimalDigits) != std::string_view::npos;
    pattern.append(has_digit ? "#" : word).push_back(' ');
  }
  return pattern;
}

std::string rounded_span(Folding::Time::duration span) {
  const auto seconds =
      std::max<std::int64_t>(std::chrono::round<std::chrono::seconds>(span).count(), 1);
  return seconds < 120 ? fmt::format("{} s", seconds) : fmt::format("{} min", seconds / 60);
}

}  // namespace

bool Folding::admit(LogLevel level, std::string_view text, Time now) {
  constexpr Allowance kComplaint{3, std::chrono::hours(1)};
  constexpr Allowance kFamily{100, std::chrono::minutes(1)};
  // These record who did what, so they fold later, and never across names.
  constexpr Allowance kEvent{20, std::chrono::minutes(10)};
  if (level > LogLevel::warning)
    return admit(repeats_, pattern_of_repeats(text), kEvent, level, text, now);
  return admit(repeats_, pattern_of_repeats(text), kComplaint, level, text, now) &&
         admit(families_, pattern_of_family(text), kFamily, level, text, now);
}

bool Folding::admit(Kinds& kinds, std::string_view pattern, Allowance allowance, LogLevel level,
                    std::string_view text, Time now) {
  const std::size_t key = std::hash<std::string_view>()(pattern) + static_cast<std::size_t>(level);
  if (kinds.size() >= kMostKinds && !kinds.contains(key)) return true;
  Kind& kind = kinds[key];
  kind.last_seen = now;
  const Time spent_until = std::max(kind.spent_until, now) + allowance.for_one_more;
  if (spent_until <= now + allowance.lines * allowance.for_one_more) {
    kind.spent_until = spent_until;
    return true;
  }
  if (kind.count++ == 0) kind.counting_since = now;
  kind.latest = {level, printable(text.substr(0, kLongestSummary))};
  return false;
}

std::vector<Folding::Summary> Folding::take_due(Time now) {
  if (now < next_look_) return {};
  next_look_ = now + std::chrono::seconds(1);
  return take(now, false);
}

std::vector<Folding::Summary> Folding::take_all(Time now) { return take(now, true); }

std::vector<Folding::Summary> Folding::take(Time now, bool all) {
  std::vector<Summary> summaries;
  for (Kinds* kinds : {&repeats_, &families_}) {
    for (auto next = kinds->begin(); next != kinds->end();) {
      Kind& kind = next->second;
      const bool has_ended = all || now - kind.last_seen >= kEndOfComplaint;
      const auto span = now - kind.counting_since;
      const auto interval =
          kSummaryIntervals[std::min(kind.summaries, kSummaryIntervals.size() - 1)];
      if (kind.count != 0 && (has_ended || span >= interval)) {
        summaries.push_back(std::move(kind.latest));
        summaries.back().text += fmt::format(
            " ({}repeated {} {} in the last {})", kinds == &families_ ? "lines like it were " : "",
            kind.count, kind.count == 1 ? "time" : "times", rounded_span(span));
        kind.count = 0;
        ++kind.summaries;
      }
      next = has_ended ? kinds->erase(next) : std::next(next);
    }
  }
  return summaries;
}

}  // namespace farblk::log
