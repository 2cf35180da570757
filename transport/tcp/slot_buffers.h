#pragma once

#include <vector>

#include "core/memory.h"

namespace farblk {

// The memory behind a link's slots. A request gets the buffer that came free last, whatever its
// slot: that one is still in the CPU's cache, and the others never become resident.
class SlotBuffers {
 public:
  explicit SlotBuffers(const Limits& limits);

  // No more than one for each slot may be out.
  Bytes take(std::size_t length);
  void give_back(Bytes buffer) { free_.push_back(buffer.data()); }
  // For one that the stream has on loan until it has sent up to `mark`. Marks only grow.
  void give_back_at(std::uint64_t mark, Bytes buffer);
  void on_sent(std::uint64_t sent_bytes);

  void discard_contents() { discard_pages(memory_.bytes()); }

 private:
  struct Loan {
    std::uint64_t mark = 0;
    std::byte* buffer = nullptr;
  };

  Region memory_;
  std::vector<std::byte*> free_;
  std::vector<Loan> loans_;  // A ring, indexed by the two counts.
  std::uint64_t loans_made_ = 0, loans_ended_ = 0;
};

}  // namespace farblk
