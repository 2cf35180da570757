// Whether a session may open an export: its access, whether a mapping may resume, and the claim.
#pragma once

#include "daemon/exports/export.h"
#include "daemon/volume/standstill.h"
#include "protocol/block_extensions.h"

namespace farblk {

struct OpenAttempt {
  OpenRequest request;
  std::string session_name;
  std::vector<Peer> peers;           // One per path, and at least one.
  bool accepts_read_only = true;     // Whether a client that wants to write can be given less.
  std::uint64_t kernel_mapping = 0;  // See Claimant.
  std::function<void()> evict, withdraw;
};

struct OpenOutcome {
  OpenReply reply;                      // All but the device.
  std::shared_ptr<const Export> offer;  // Null if it failed.
  std::uint64_t ticket = 0;             // Of the claim, for a writer.
  bool awaits_flush = false;            // See Claims::note_flush().
  bool replays_for_free = false;        // Not on the client's word alone.
};

// Runs on the loop that owns the claims, as does `done`.
void open_export(ExportCatalog& catalog, Standstills& standstills, const OpenAttempt& attempt,
                 const std::function<void(OpenOutcome)>& done);

bool allows_all(ExportCatalog& catalog, const Export& offer, const std::vector<Peer>& peers);

}  // namespace farblk
