#pragma once

#include "vhost/chain.h"
#include "vhost/inflight.h"
#include "vhost/ring_layout.h"

namespace farblk::vhost {

// The device's side of a running virtqueue. The guest is hostile: all that it wrote is copied once
// and then checked, and a violation throws.
class Ring {
 public:
  struct Setup {
    std::uint32_t size = 0;
    std::uint16_t base = 0;  // The available index to go on from.
    RingAddresses addresses;
    bool has_event_index = false;
  };

  Ring(const GuestMemory& memory, const Setup& setup, InflightMarks marks);

  void locate(const RingAddresses& addresses);  // Also after each change of the memory table.
  std::uint16_t base() const { return next_available_; }

  // Requests that a predecessor took and never answered. They come first.
  bool has_leftovers() const { return !leftovers_.empty(); }
  // If there is no request, it asks the guest to kick us for the next one.
  bool take(Chain& chain);
  void answer(std::uint16_t head, std::uint32_t bytes_written);
  // Shows the guest the answers so far, and returns whether it wants an interrupt.
  bool publish();

 private:
  void recover();
  bool has_available();
  void read_chain(std::uint16_t head, Chain& chain) const;
  void log_used(const std::byte* begin, std::size_t size) const;

  const GuestMemory& memory_;
  RingLayout layout_;
  RingAddresses addresses_;
  bool has_event_index_;
  InflightMarks marks_;
  std::uint16_t next_available_, known_available_ = 0, used_index_ = 0;
  std::vector<std::uint16_t> leftovers_;  // The oldest is last.
  std::vector<vring_used_elem> answers_;
};

}  // namespace farblk::vhost
