// The block messages that only two farblk ends exchange. See docs/internals/protocol.md.
#pragma once

#include "core/expectation.h"
#include "core/geometry.h"
#include "protocol/rnbd.h"

namespace farblk {

// The data of every extension request that has a reply, padded with zeroes.
inline constexpr std::size_t kExtensionReplySize = 4096;
inline constexpr std::size_t kMaxExtentsPerReply = 500;
// The longest range of one trim, zero, prefetch or extents request.
inline constexpr std::uint32_t kMaxRange = 1U << 30;

struct OpenRequest {
  std::uint32_t header = rnbd::kOpenWithEvidence;
  AccessMode mode{};
  std::string name;
  Uuid owner{};
  std::uint64_t run = 0;
  bool resumes = false;
  Expectation expected;  // If it resumes.
  // Not 0 if further queues are to join. It counts up with each open, and a new round ends the
  // last.
  std::uint64_t round = 0;
  bool can_replay = false;  // It has all its unflushed writes, so another cache epoch will do.
  // It repeats a write that finds no room, which then holds no slot while it waits.
  bool waits_for_room = false;
  std::string baseline_id;  // The disk id of a snapshot with which the extents are to be compared.

  static void fields(auto& self, auto& codec) {
    codec(self.header)(self.mode)(self.name, kMaxNameSize)(self.owner)(self.run)(self.resumes);
    codec(self.expected.disk_id, kMaxNameSize)(self.expected.size);
    codec(self.expected.has_unflushed_writes)(self.expected.cache_epoch);
    codec(self.expected.was_writable)(self.expected.generation);
    codec(self.round)(self.can_replay);
    if (!codec.has_more()) return;  // Release 0.6.0 sends no more.
    codec(self.waits_for_room)(self.baseline_id, kMaxNameSize);
  }
};

struct OpenReply {
  std::uint16_t error = 0;  // An errno value; then only `reason` counts.
  std::string reason;
  std::uint32_t device = 0;
  Geometry geometry;
  std::string disk_id;
  Uuid cache_epoch{};
  std::uint64_t generation = 0;
  Uuid group{};                // For a JoinRequest. Zero if no queue can join.
  bool allows_replay = false;  // The mapping is the only writer, and its old writes can be fenced.
  bool writes_are_durable = false;  // As soon as they are answered.
  bool has_gateways = false;        // Other daemons may offer the disk too, with the same claims.
  bool has_baseline = false;

  static void fields(auto& self, auto& codec) {
    constexpr std::size_t kLongestReason = 2048;
    codec(self.error)(self.reason, kLongestReason)(self.device)(self.geometry.size);
    codec(self.geometry.block_size)(self.geometry.preferred_block_size);
    codec(self.geometry.read_only)(self.geometry.rotational);
    codec(self.disk_id, kMaxNameSize)(self.cache_epoch)(self.generation);
    std::uint8_t reserved = 0;
    codec(self.group)(reserved)(self.allows_replay)(self.writes_are_durable)(self.has_gateways);
    codec(self.has_baseline);
  }
};

// Opens in this session what a mapping's first queue has open in another. It gets an OpenReply.
struct JoinRequest {
  std::uint32_t header = rnbd::kJoin;
  Uuid group{};

  static void fields(auto& self, auto& codec) { codec(self.header)(self.group); }
};

struct ExportListing {
  std::string name;
  std::uint64_t size = 0;
  bool read_only = false;
  bool shared = false;

  static void fields(auto& self, auto& codec) {
    codec(self.name, kMaxNameSize)(self.size)(self.read_only)(self.shared);
  }
};

// As many as fit into one reply. An empty page ends the list.
std::vector<std::byte> encode_listing_page(std::span<const ExportListing> exports);
std::optional<std::vector<ExportListing>> decode_listing_page(ConstBytes bytes);

std::vector<std::byte> encode_extents(std::span<const Extent> extents);
// Fills as much of `room` as it can and returns that part. Empty unless there is at least one
// extent, none is empty, and together they are within `length`.
std::span<Extent> decode_extents(ConstBytes bytes, std::uint64_t length, std::span<Extent> room);

// Whether a client could use a disk of this shape.
bool is_plausible(const Geometry& geometry);

}  // namespace farblk
