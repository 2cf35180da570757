#include "vhost/chain.h"

#include <algorithm>

namespace farblk::vhost {

template <class Visit>
bool Segments::for_each_piece(std::uint64_t offset, std::uint64_t length, Visit visit) const {
  std::uint64_t done = 0;
  for (const Piece& piece : pieces_) {
    if (done == length) break;
    const std::uint64_t skipped = std::min<std::uint64_t>(offset, piece.length);
    const std::uint64_t count = std::min(piece.length - skipped, length - done);
    if (count != 0 && !visit(piece.address + skipped, done, count)) return false;
    offset -= skipped;
    done += count;
  }
  return true;
}

bool Segments::is_in(const GuestMemory& memory, std::uint64_t offset, std::uint64_t length) const {
  return for_each_piece(offset, length,
                        [&](auto address, auto, auto count) { return memory.has(address, count); });
}

bool Segments::read(const GuestMemory& memory, std::uint64_t offset, Bytes into) const {
  return for_each_piece(offset, into.size(), [&](auto address, auto done, auto count) {
    return memory.read(address, into.subspan(done, count));
  });
}

bool Segments::write(const GuestMemory& memory, std::uint64_t offset, ConstBytes data) const {
  return for_each_piece(offset, data.size(), [&](auto address, auto done, auto count) {
    return memory.write(address, data.subspan(done, count));
  });
}

}  // namespace farblk::vhost
