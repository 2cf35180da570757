// Which path gets the next request.
#pragma once

#include "transport/client_path.h"

namespace farblk {

class PathChooser {
 public:
  Policy policy = Policy::min_inflight;

  // Null if none is up.
  ClientPath* choose(std::span<const std::unique_ptr<ClientPath>> paths, std::uint32_t queue_depth);

 private:
  std::size_t next_ = 0;
};

}  // namespace farblk
