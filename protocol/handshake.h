// What two farblk ends say when a path connects, the same on every link. An RDMA link makes these
// up for a kernel peer from what RTRS carries. See docs/internals/protocol.md.
#pragma once

#include "protocol/codec.h"

namespace farblk {

inline constexpr std::uint8_t kProtocolVersion = 1;
// The longest encoded Hello, Welcome, Refusal or control message.
inline constexpr std::size_t kMaxControlSize = 4096;

inline constexpr std::uint32_t kFeatureChecksum = 1U << 0;

// One connection of one path: the unit that is fenced.
struct Incarnation {
  Uuid path{};
  std::uint16_t count = 0;  // Goes up with each attempt, and wraps.

  bool operator==(const Incarnation&) const = default;
  bool is_older_than(const Incarnation& other) const {
    return static_cast<std::int16_t>(count - other.count) < 0;
  }
};

struct Hello {
  std::uint8_t version = kProtocolVersion;  // 0 stands for a kernel client.
  std::uint32_t features = 0;
  Uuid session{};
  Incarnation incarnation;
  bool may_create_session = false;
  Uuid owner{};
  std::string session_name, service, hostname, private_data;

  // In the verbs:// exchange, other fields follow these, and those of a Welcome.
  static void fields(auto& self, auto& codec) {
    codec(self.version)(self.features)(self.session)(self.incarnation.path);
    codec(self.incarnation.count)(self.may_create_session)(self.owner);
    codec(self.session_name, kMaxNameSize)(self.service, kMaxNameSize);
    codec(self.hostname, kMaxNameSize)(self.private_data, kMaxPrivateDataSize);
  }
};

struct Welcome {
  std::uint8_t version = kProtocolVersion;  // 0 stands for a kernel server.
  std::uint32_t features = 0;               // Those of the Hello that are in force.
  Limits limits;
  Uuid instance{};  // Changes when the server has made the session anew. Zero for a kernel.
  std::string hostname, private_data;

  static void fields(auto& self, auto& codec) {
    codec(self.version)(self.features)(self.limits.queue_depth)(self.limits.max_io_size);
    codec(self.instance)(self.hostname, kMaxNameSize)(self.private_data, kMaxPrivateDataSize);
  }
};

std::vector<std::byte> encode_refusal(const Refusal& refusal);
std::optional<Refusal> decode_refusal(ConstBytes bytes);

// The nearest errno value. For a kernel's reject, refusal_from_errno is the reverse: it gives
// unknown_session for ENXIO, path_in_use for ECONNRESET and name_in_use for EEXIST.
int errno_of(RefusalCode code);
Refusal refusal_from_errno(int code);

// Whether RTRS can address that many slots of that size, each with a page for its headers.
bool is_valid(const Limits& limits);
// The kernel's rule: not empty, not too long, and without '/' or '.'.
bool is_valid_session_name(std::string_view name);

}  // namespace farblk
