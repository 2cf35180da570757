// Lets whoever gave a command hear the warnings that it causes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace farblk::log {

// On whose behalf a thread works. It passes by itself to what the thread hands to an Offloader, or
// to a loop's post() or after(). Timers, tasks and I/O serve many callers and lose it, so a command
// that goes on after one of those uses carry(), or keeps its audience and opens a scope.
enum class Audience : std::uint64_t { nobody };

Audience current_audience();

class AudienceScope {
 public:
  explicit AudienceScope(Audience audience);
  AudienceScope(const AudienceScope&) = delete;
  AudienceScope& operator=(const AudienceScope&) = delete;
  ~AudienceScope();

 private:
  Audience outer_;
};

// Makes `work` run for the present audience, whoever calls it.
template <class Work>
auto carry(Work work) {
  return [audience = current_audience(), work = std::move(work)](auto&&... arguments) {
    const AudienceScope scope(audience);
    return work(std::forward<decltype(arguments)>(arguments)...);
  };
}

// A new audience. While it exists, it keeps each warning and error that is logged for it, once,
// whatever the log's level and limits are.
class Transcript {
 public:
  Transcript();
  Transcript(const Transcript&) = delete;
  Transcript& operator=(const Transcript&) = delete;
  ~Transcript();

  Audience audience() const { return audience_; }
  std::vector<std::string> lines() const;  // If there are very many, the last one counts the rest.

  // For the log. Both are about the current audience, whose transcript may have ended.
  static bool is_kept();
  static void add(std::string_view line);

 private:
  Audience audience_;
  std::vector<std::string> lines_;
  std::size_t lines_left_out_ = 0;
};

}  // namespace farblk::log
