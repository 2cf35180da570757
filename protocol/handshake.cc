#include "protocol/handshake.h"

#include <bit>
#include <utility>

#include "core/memory.h"
#include "core/text.h"

namespace farblk {
namespace {

struct RefusalMessage : Refusal {
  static void fields(auto& self, auto& codec) {
    constexpr std::size_t kLongestText = 1024;
    codec(self.code)(self.message, kLongestText)(self.details, kLongestText);
  }
};

}  // namespace

std::vector<std::byte> encode_refusal(const Refusal& refusal) {
  return encode(RefusalMessage{refusal});
}

std::optional<Refusal> decode_refusal(ConstBytes bytes) { return decode<RefusalMessage>(bytes); }

int errno_of(RefusalCode code) {
  switch (code) {
    case RefusalCode::unknown_service:
      return EPROTONOSUPPORT;
    case RefusalCode::session_limit:
      return EUSERS;
    case RefusalCode::not_allowed:
      return EACCES;
    case RefusalCode::version_mismatch:
      return EPROTO;
    case RefusalCode::name_in_use:
      return EEXIST;
    case RefusalCode::out_of_resources:
      return ENOMEM;
    case RefusalCode::unknown_session:
      return ENXIO;
    case RefusalCode::path_in_use:
      return ECONNRESET;
  }
  return ECONNREFUSED;
}

Refusal refusal_from_errno(int code) {
  Refusal refusal{.code = RefusalCode::out_of_resources, .message = errno_text(code)};
  for (auto value = static_cast<int>(RefusalCode::unknown_service);
       value <= static_cast<int>(RefusalCode::path_in_use); ++value) {
    const auto candidate = static_cast<RefusalCode>(value);
    if (errno_of(candidate) == code) refusal.code = candidate;
  }
  return refusal;
}

bool is_valid(const Limits& limits) {
  constexpr unsigned kImmediateBits = 28;
  if (limits.queue_depth == 0 || limits.queue_depth > UINT16_MAX) return false;
  if (limits.max_io_size == 0 || limits.max_io_size % kPageSize != 0) return false;
  const std::uint64_t slot_size = std::uint64_t{limits.max_io_size} + kPageSize;
  return std::cmp_less_equal(std::bit_width(limits.queue_depth - 1) + std::bit_width(slot_size - 1),
                             kImmediateBits);
}

bool is_valid_session_name(std::string_view name) {
  constexpr std::string_view kForbidden("/.\0", 3);
  return !name.empty() && name.size() <= kMaxNameSize &&
         name.find_first_of(kForbidden) == std::string_view::npos;
}

}  // namespace farblk
