#pragma once

#include <string>

#include "farblk/types.h"

namespace farblk {

// What a client knew of its disk, and needs to be true still.
struct Expectation {
  std::string disk_id;
  std::uint64_t size = 0;
  bool has_unflushed_writes = false;
  Uuid cache_epoch{};
  bool was_writable = false;
  std::uint64_t generation = 0;
};

inline constexpr std::string_view kWritesMayBeLost =
    "writes that were answered but not flushed may be lost, since the server has lost its cache: "
    "its host has restarted, its disk was detached, or its upstream was lost";

}  // namespace farblk
