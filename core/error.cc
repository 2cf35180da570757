#include "farblk/error.h"

#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "core/check.h"
#include "core/text.h"

namespace farblk {
namespace {

std::string sentence(int code, std::string_view action, std::string_view why,
                     std::string_view fix) {
  std::string text(action);
  text += ": ";
  text += why.empty() ? std::generic_category().message(code) : std::string(why);
  if (!fix.empty()) text.append("; ").append(fix);
  return text;
}

}  // namespace

Error::Error(int code, std::string_view action, std::string_view why, std::string_view fix)
    : std::runtime_error(sentence(code, action, why, fix)), code_(code) {}

std::string_view to_string(RefusalCode code) {
  switch (code) {
    case RefusalCode::unknown_service:
      return "unknown service";
    case RefusalCode::session_limit:
      return "session limit reached";
    case RefusalCode::not_allowed:
      return "not allowed";
    case RefusalCode::version_mismatch:
      return "version mismatch";
    case RefusalCode::name_in_use:
      return "name in use";
    case RefusalCode::out_of_resources:
      return "out of resources";
    case RefusalCode::unknown_session:
      return "unknown session";
    case RefusalCode::path_in_use:
      return "path in use";
  }
  return "refused";  // A code from a later release.
}

std::string to_string(const Refusal& refusal) {
  std::string text(to_string(refusal.code));
  if (!refusal.message.empty()) text += ": " + printable(refusal.message);
  if (!refusal.details.empty()) text += " (" + printable(refusal.details) + ")";
  return text;
}

void check_failed(const char* condition, const char* file, int line) {
  (void)std::fprintf(stderr, "farblk: internal error at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace farblk
