// What crosses a control socket: one request and one reply, each a run of fields that end in a
// zero byte. No I/O.
//
//   request:  "read" PATH DEPTH  |  "write" PATH TEXT
//   reply:    ERRNO MESSAGE (KIND PATH TEXT)... "end"
//
// The entries in the reply to a write are values with the path "warning": what the write has made
// the program warn about. One with the path "answer" has the answer to a question.
//
// The program then closes the connection, or after a leased action only its own direction.
#pragma once

#include <optional>

#include "sysfs-like-config/tree.h"

namespace farblk {

inline constexpr std::size_t kMaxControlRequest = 16 << 10;
inline constexpr std::string_view kControlWarning = "warning", kControlAnswer = "answer";

struct ControlRequest {
  bool is_write = false;
  std::string path;
  std::string text;  // Write.
  int depth = 0;     // Read.
};

struct ControlReply {
  int error = 0;
  std::string message;
  std::vector<tree::Entry> entries;
};

std::string encode_control_request(const ControlRequest& request);
// Empty while `bytes` may still become a request; throws if they never will.
std::optional<ControlRequest> parse_control_request(std::string_view bytes);

// So that a long reply can be encoded bit by bit, and passed as `earlier_entries`.
std::string encode_control_entries(const std::vector<tree::Entry>& entries);
std::string encode_control_reply(const ControlReply& reply, std::string_view earlier_entries = {});
std::optional<ControlReply> parse_control_reply(std::string_view bytes);  // Empty if malformed.

}  // namespace farblk
