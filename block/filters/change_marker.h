// For a snapshot that is compared with others: marks in its extents what they have in common.
#pragma once

#include <deque>

#include "block/call.h"
#include "block/completer.h"
#include "core/loop/offload.h"

namespace farblk {

// Gives the parts of a range in which the two may differ, in order. It may block, and never fails.
using Comparison = std::function<std::vector<ByteRange>(ByteRange within)>;

inline constexpr std::size_t kMostComparisons = 32;  // See Extent::unchanged.
inline constexpr std::uint64_t kComparedAtOnce = 1 << 30;

// Clients ask for a few extents at a time. Snapshots do not change, so it works out a whole window
// of the disk once, and answers from that.
class ChangeMarker final : public Disk {
 public:
  ChangeMarker(EventLoop& loop, std::shared_ptr<Disk> disk, std::vector<Comparison> comparisons);

  Geometry geometry() const override { return disk_->geometry(); }
  void submit(Io& io) override;

 private:
  struct Stretch {
    std::uint64_t end = 0;
    Extent state;  // Without a length.
  };

  void serve();
  void answer(Io& io);
  void compare(ByteRange window);
  void probe_from(std::uint64_t offset);
  void on_probed();
  void add_stretches(std::uint64_t offset, Extent extent);

  std::vector<Comparison> comparisons_;
  List<Io> waiting_;
  ByteRange window_;
  bool is_working_ = false;
  std::vector<std::deque<ByteRange>> differences_;  // Those that lie ahead of the probe.
  std::vector<Stretch> stretches_;
  Call probe_;
  Completer completer_;
  Offloader helper_;
  std::shared_ptr<Disk> disk_;
};

}  // namespace farblk
