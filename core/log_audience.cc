#include "core/log_audience.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace farblk::log {
namespace {

constexpr std::size_t kMostTranscriptLines = 200;

thread_local Audience audience_of_thread = Audience::nobody;

struct OpenTranscripts {
  std::mutex mutex;  // Also guards their lines.
  std::map<Audience, Transcript*> by_audience;
  std::uint64_t made = 0;
};

OpenTranscripts& open_transcripts() {
  static auto* const instance = new OpenTranscripts;  // Never freed: threads may log during exit.
  return *instance;
}

}  // namespace

Audience current_audience() { return audience_of_thread; }

AudienceScope::AudienceScope(Audience audience)
    : outer_(std::exchange(audience_of_thread, audience)) {}

AudienceScope::~AudienceScope() { audience_of_thread = outer_; }

Transcript::Transcript() {
  OpenTranscripts& all = open_transcripts();
  const std::lock_guard lock(all.mutex);
  audience_ = Audience{++all.made};
  all.by_audience.emplace(audience_, this);
}

Transcript::~Transcript() {
  const std::lock_guard lock(open_transcripts().mutex);
  open_transcripts().by_audience.erase(audience_);
}

std::vector<std::string> Transcript::lines() const {
  const std::lock_guard lock(open_transcripts().mutex);
  std::vector<std::string> lines = lines_;
  if (lines_left_out_ != 0) lines.push_back(fmt::format("and {} more warnings", lines_left_out_));
  return lines;
}

bool Transcript::is_kept() {
  if (audience_of_thread == Audience::nobody) return false;
  const std::lock_guard lock(open_transcripts().mutex);
  return open_transcripts().by_audience.contains(audience_of_thread);
}

void Transcript::add(std::string_view line) {
  OpenTranscripts& all = open_transcripts();
  const std::lock_guard lock(all.mutex);
  const auto found = all.by_audience.find(audience_of_thread);
  if (found == all.by_audience.end()) return;
  Transcript& transcript = *found->second;
  if (std::ranges::find(transcript.lines_, line) != transcript.lines_.end()) return;
  if (transcript.lines_.size() < kMostTranscriptLines) {
    transcript.lines_.emplace_back(line);
  } else {
    ++transcript.lines_left_out_;
  }
}

}  // namespace farblk::log
