// Which requests we have taken from a ring and not answered. The peer keeps this memory across our
// restarts, so that a successor can carry them out.
#pragma once

#include <memory>
#include <vector>

#include "vhost/shared_file.h"

namespace farblk::vhost {

// One ring's part. A later release must be able to read it, since an upgrade hands it over.
class InflightMarks {
 public:
  explicit InflightMarks(std::uint32_t ring_size);  // For a peer that keeps none for us.
  InflightMarks(std::shared_ptr<SharedFile> area, Bytes part);  // Throws for an unknown format.

  static std::size_t size_for(std::uint32_t ring_size);
  bool outlives_us() const { return area_ != nullptr; }

  bool is_marked(std::uint16_t head) const {
    return order_of(head).load(std::memory_order_relaxed) != 0;
  }
  void mark(std::uint16_t head) { order_of(head).store(++latest_, std::memory_order_release); }
  void unmark(std::uint16_t head) { order_of(head).store(0, std::memory_order_release); }
  // The used index up to which all answered requests have been unmarked.
  std::uint16_t settled_index() const;
  void settle(std::uint16_t used_index);
  // Before the first mark(): the marked heads, oldest first.
  std::vector<std::uint16_t> recover(std::uint32_t ring_size);

 private:
  // The format, the settled index, then for each head its place in the order of taking, or 0.
  enum Word : std::uint8_t { format, settled, first_head = 8 };

  std::atomic_ref<std::uint64_t> word(std::size_t index) const {
    return std::atomic_ref(words_[index]);
  }
  std::atomic_ref<std::uint64_t> order_of(std::uint16_t head) const {
    return word(first_head + head);
  }

  std::shared_ptr<SharedFile> area_;
  std::vector<std::uint64_t> own_words_;
  std::uint64_t* words_;
  std::uint64_t latest_ = 0;
};

// The parts of all rings.
class InflightArea {
 public:
  // Makes an empty area for the rings that `shape` names, and fills in its size. All three throw.
  static Fd create(InflightShape& shape);
  void adopt(const Fd& file, const InflightShape& shape);
  InflightMarks marks_for(std::uint32_t queue, std::uint32_t ring_size) const;

 private:
  std::shared_ptr<SharedFile> file_;
  InflightShape shape_;
};

}  // namespace farblk::vhost
