// For a struct that is laid out just as its bytes travel.
#pragma once

#include <cstring>
#include <type_traits>

#include "farblk/types.h"

namespace farblk {

template <class Layout>
ConstBytes as_wire(const Layout& layout) {
  static_assert(alignof(Layout) == 1 || std::has_unique_object_representations_v<Layout>,
                "padding would carry stale memory to the peer");
  return std::as_bytes(std::span(&layout, 1));
}

// `bytes` has room for it.
template <class Layout>
Layout from_wire(ConstBytes bytes) {
  Layout layout;
  std::memcpy(&layout, bytes.data(), sizeof layout);
  return layout;
}

}  // namespace farblk
