// The lines of a report by `farblk doctor`.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace farblk::cli {

enum class Verdict : std::uint8_t { ok, limited, broken };

struct Finding {
  Verdict verdict = Verdict::ok;
  std::string topic, fact, fix;
};

using ReportFinding = std::function<void(const Finding&)>;

// From an error's sentence. Uses its own fix if it has one.
Finding finding_from(const std::string& sentence, Verdict verdict, const std::string& topic,
                     const std::string& other_fix);
void print_finding(const Finding& finding);

}  // namespace farblk::cli
