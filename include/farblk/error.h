// How libfarblk reports failure and logs. See libfarblk(3).
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#define FARBLK_API __attribute__((visibility("default")))

namespace farblk {

// Set-up calls throw this. Calls on the I/O path return an errno value instead.
class FARBLK_API Error : public std::runtime_error {
 public:
  // what() reads "ACTION: WHY; FIX". An empty `why` stands for the text of `code`.
  Error(int code, std::string_view action, std::string_view why = {}, std::string_view fix = {});

  int code() const noexcept { return code_; }  // An errno value.

 private:
  int code_;
};

// The values travel on the wire.
enum class RefusalCode : std::uint8_t {
  unknown_service = 1,
  session_limit = 2,
  not_allowed = 3,
  version_mismatch = 4,
  name_in_use = 5,
  out_of_resources = 6,
  unknown_session = 7,  // The path wanted to join a session that the server does not have.
  path_in_use = 8,      // An earlier connection of this path has not ended yet.
};

// Why a server turned a connection away.
struct Refusal {
  RefusalCode code = RefusalCode::not_allowed;
  std::string message;
  std::string details;
};

FARBLK_API std::string_view to_string(RefusalCode code);
FARBLK_API std::string to_string(const Refusal& refusal);

// The values are syslog's priorities.
enum class LogLevel : std::uint8_t { error = 3, warning = 4, info = 6, debug = 7 };

// Lines less urgent than `level` are dropped. The default is info.
FARBLK_API void set_log_level(LogLevel level);
// Replaces standard error as the destination. Calls come from any thread, one at a time.
FARBLK_API void set_log_handler(std::function<void(LogLevel, std::string_view)> handler);

FARBLK_API std::string_view version();

}  // namespace farblk
