#pragma once

#include <cstdint>
#include <string>

namespace farblk {

// Why a client does not get a disk, or the right to write to it. Each protocol says it in its way.
struct Denial {
  enum class Kind : std::uint8_t {
    unknown_export,  // Or none for this client: the two must look the same.
    unavailable,     // The export is there, but its disk is not, or not yet.
    try_again,       // A step has failed for a reason that may pass.
    read_only,
    held_by_another,
    cannot_resume,  // The disk is not as the client left it, or a later run has taken over.
  };

  Kind kind{};
  std::string reason;  // For the client.
};

}  // namespace farblk
