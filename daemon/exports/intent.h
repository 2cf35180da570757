// What a client wants of a disk, and what it is granted, in the terms of no protocol.
#pragma once

#include <vector>

#include "core/geometry.h"
#include "core/keepsake.h"
#include "daemon/volume/claim_accounts.h"
#include "daemon/volume/denial.h"

namespace farblk {

// What a host names beside the export, so that it never gets another disk than the one it knows.
struct DiskKey {
  std::uint64_t identity = 0;  // Of the disk's id and the size of its sectors.
  std::uint64_t rollbacks = 0;

  bool operator==(const DiskKey&) const = default;
};

// See HostBook. Each of its paths is an attachment, and all have the same owner. The first write
// through one takes the claim, which evicts the one that had it.
struct HostIntent {
  DiskKey key;
  std::string path;  // One word, which is the same whenever this path connects.
  // Says yes once the host has shown that it has not given this path up, and so has not sent its
  // writes again on another. After a no, they end with ECANCELED. Control thread only.
  std::function<void(std::function<void(bool)>)> confirm_path;
};

struct Intent {
  enum class Use : std::uint8_t {
    read,
    write,
    write_if_allowed,  // Otherwise it gets the disk for reading, and is told so.
  };

  std::vector<Peer> peers;   // One for each path, and at least one.
  std::string session_name;  // For a search path with a folder for each.
  Use use = Use::write_if_allowed;
  // Otherwise it would take a denial as final, and so is kept waiting for what should soon pass.
  bool asks_again = false;
  bool waits_for_room = false;  // It repeats a write that ends with kNoRoom.

  // A client that does not say whether it will write claims the disk at its first write, and has no
  // grace period. All attachments with the same name here are one writer. Of the rest, it uses
  // only the claimant's description, and what resume_from() sets.
  std::optional<std::string> late_writer_name;

  std::optional<HostIntent> host;

  Claimant claimant;
  bool is_migration = false;  // See ClaimRequest.
  bool can_reopen = false;    // It attaches anew by itself when it is withdrawn.
  bool resumes = false;       // Only if `expected` holds.
  bool can_replay = false;    // It has all its unflushed writes, so another cache epoch will do.
  Expectation expected;
  bool has_kept_claim = false;  // A late writer then claims the disk at once.

  // For a client whose connection has outlasted a restart.
  void resume_from(const Keepsake& keepsake) {
    use = keepsake.expected.was_writable ? Use::write_if_allowed : Use::read;
    resumes = true;
    expected = keepsake.expected;
    has_kept_claim = keepsake.owner.has_value();
    claimant.owner = keepsake.owner.value_or(Uuid());
  }
};

struct Terms {
  Geometry geometry;  // `read_only` is for this client, whose requests must be validated by it.
  std::string disk_id;
  Uuid cache_epoch{};
  std::uint64_t generation = 0;  // For a reader, the number of rollbacks.
  bool can_be_fenced = false;    // The next process waits for the writes that this one leaves.
  bool allows_replay = false;    // It is the only writer, and its old writes can be fenced.
  bool writes_are_durable = false;
  bool has_other_servers = false;  // They offer the same disk, with the same claims.
};

}  // namespace farblk
