#include "sysfs-like-config/control_protocol.h"

#include <algorithm>
#include <cerrno>

#include "core/text.h"

namespace farblk {
namespace {

void append_field(std::string& bytes, std::string_view field) {
  if (field.find('\0') != std::string_view::npos) {
    throw Error(EINVAL, "bad value '" + printable(field) + "'", "it contains a zero byte");
  }
  bytes.append(field).push_back('\0');
}

std::optional<tree::Kind> parse_kind(std::string_view field) {
  using enum tree::Kind;
  for (const tree::Kind kind : {directory, value, setting, action}) {
    if (field.size() == 1 && field[0] == static_cast<char>(kind)) return kind;
  }
  return std::nullopt;
}

}  // namespace

std::string encode_control_request(const ControlRequest& request) {
  std::string bytes;
  append_field(bytes, request.is_write ? "write" : "read");
  append_field(bytes, request.path);
  append_field(bytes, request.is_write ? request.text : std::to_string(request.depth));
  return bytes;
}

std::optional<ControlRequest> parse_control_request(std::string_view bytes) {
  constexpr std::string_view kAction = "bad control request";
  if (bytes.size() > kMaxControlRequest) throw Error(EMSGSIZE, kAction, "it is over 16 KiB");
  const auto fields = split(bytes, '\0');
  if (fields.size() < 4) return std::nullopt;
  ControlRequest request{.is_write = fields[0] == "write", .path = std::string(fields[1])};
  if (request.is_write) {
    request.text = fields[2];
    return request;
  }
  const auto depth = parse_number(fields[2]);
  if (fields[0] != "read" || !depth) throw Error(EPROTO, kAction, "it is malformed");
  request.depth = static_cast<int>(std::min<std::uint64_t>(*depth, tree::kWholeTree));
  return request;
}

std::string encode_control_entries(const std::vector<tree::Entry>& entries) {
  std::string bytes;
  for (const tree::Entry& entry : entries) {
    append_field(bytes, std::string(1, static_cast<char>(entry.kind)));
    append_field(bytes, entry.path);
    append_field(bytes, entry.text);
  }
  return bytes;
}

std::string encode_control_reply(const ControlReply& reply, std::string_view earlier_entries) {
  std::string bytes;
  append_field(bytes, std::to_string(reply.error));
  append_field(bytes, printable(reply.message));
  bytes.append(earlier_entries).append(encode_control_entries(reply.entries));
  append_field(bytes, "end");
  return bytes;
}

std::optional<ControlReply> parse_control_reply(std::string_view bytes) {
  constexpr std::uint64_t kLargestErrno = 4095;
  const auto fields = split(bytes, '\0');
  const std::size_t count = fields.size() - 1;  // What follows the last zero byte is no field.
  if (count < 3 || count % 3 != 0 || fields[count - 1] != "end") return std::nullopt;
  const auto error = parse_number(fields[0]);
  if (!error || *error > kLargestErrno) return std::nullopt;
  ControlReply reply{.error = static_cast<int>(*error), .message = std::string(fields[1])};
  for (std::size_t i = 2; i + 3 < count; i += 3) {
    const auto kind = parse_kind(fields[i]);
    if (!kind) return std::nullopt;
    reply.entries.push_back({*kind, std::string(fields[i + 1]), std::string(fields[i + 2])});
  }
  return reply;
}

}  // namespace farblk
