#pragma once

#include <chrono>
#include <cstddef>

namespace farblk {

// How a mapping guards its unflushed writes. Zero turns either off.
struct ReplayOptions {
  std::size_t memory = 64 << 20;
  std::chrono::milliseconds idle_flush{1000};
};

}  // namespace farblk
