#pragma once

#include <vector>

#include "vhost/guest_memory.h"

namespace farblk::vhost {

// Pieces of guest memory that count as one run of bytes. Where a guest cuts them means nothing.
class Segments {
 public:
  void clear() {
    pieces_.clear();
    size_ = 0;
  }
  void add(std::uint64_t address, std::uint32_t length) {
    pieces_.push_back({address, length});
    size_ += length;
  }
  std::uint64_t size() const { return size_; }

  // The range must be within size(). These return false if a part of it is not in `memory`.
  bool is_in(const GuestMemory& memory, std::uint64_t offset, std::uint64_t length) const;
  bool read(const GuestMemory& memory, std::uint64_t offset, Bytes into) const;
  bool write(const GuestMemory& memory, std::uint64_t offset, ConstBytes data) const;

 private:
  struct Piece {
    std::uint64_t address;
    std::uint32_t length;
  };

  template <class Visit>
  bool for_each_piece(std::uint64_t offset, std::uint64_t length, Visit visit) const;

  std::vector<Piece> pieces_;
  std::uint64_t size_ = 0;
};

// Our copy of one request's descriptors, which the guest cannot change any more.
struct Chain {
  std::uint16_t head = 0;
  Segments readable, writable;
};

}  // namespace farblk::vhost
