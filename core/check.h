// Assertions for our own bugs, never for a peer's input. They stay on in release builds.
#pragma once

namespace farblk {
[[noreturn]] void check_failed(const char* condition, const char* file, int line);
}

#define FARBLK_CHECK(condition) \
  ((condition) ? void() : ::farblk::check_failed(#condition, __FILE__, __LINE__))
