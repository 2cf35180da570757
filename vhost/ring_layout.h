#pragma once

#include <atomic>

#include "vhost/wire.h"

namespace farblk::vhost {

// Where the fields of a split virtqueue are. Its indices count up for ever, and wrap at 16 bits.
struct RingLayout {
  // A field that the other side reads or writes at any time.
  class Field {
   public:
    explicit Field(std::byte* place) : value_(*reinterpret_cast<std::uint16_t*>(place)) {}
    std::uint16_t load() const { return le16toh(value_.load()); }
    void store(std::uint16_t value) const {
      value_.store(htole16(value), std::memory_order_release);
    }
    // No later load() can overtake this. Each side writes its index, then reads whether the other
    // one sleeps; without the barrier both could miss the other's write.
    void store_before_reading(std::uint16_t value) const { value_.store(htole16(value)); }

   private:
    std::atomic_ref<std::uint16_t> value_;
  };

  std::uint32_t size = 0;  // A power of two.
  std::byte *descriptors = nullptr, *available = nullptr, *used = nullptr;

  std::size_t descriptors_size() const { return size * sizeof(vring_desc); }
  std::size_t available_size() const { return 6 + 2 * size; }
  std::size_t used_size() const { return 6 + size * sizeof(vring_used_elem); }

  Field available_flags() const { return Field(available); }
  Field available_index() const { return Field(available + 2); }
  Field available_head(std::uint16_t index) const {
    return Field(available + 4 + 2 * (index & (size - 1)));
  }
  Field used_event() const { return Field(available + available_size() - 2); }

  Field used_flags() const { return Field(used); }
  Field used_index() const { return Field(used + 2); }
  vring_used_elem& used_entry(std::uint16_t index) const {
    return reinterpret_cast<vring_used_elem*>(used + 4)[index & (size - 1)];
  }
  Field available_event() const { return Field(used + used_size() - 2); }
};

}  // namespace farblk::vhost
