#include "client/commands/diagnosing/findings.h"

#include <fmt/format.h>

#include "client/commands/commands.h"
#include "core/text.h"

namespace farblk::cli {

Finding finding_from(const std::string& sentence, Verdict verdict, const std::string& topic,
                     const std::string& other_fix) {
  const std::size_t fix = sentence.find("; ");
  return {verdict, topic, sentence.substr(0, fix),
          fix == std::string::npos ? other_fix : sentence.substr(fix + 2)};
}

void print_finding(const Finding& finding) {
  const std::string_view label = finding.verdict == Verdict::ok        ? "ok"
                                 : finding.verdict == Verdict::limited ? "warning"
                                                                       : "FAILED";
  print(fmt::format("{:<9}{:<15}{}\n", label, finding.topic, printable(trim(finding.fact))));
  if (!finding.fix.empty()) print(fmt::format("{:<24}fix: {}\n", "", printable(finding.fix)));
}

}  // namespace farblk::cli
