#include "block/filters/change_marker.h"

#include <algorithm>

namespace farblk {

ChangeMarker::ChangeMarker(EventLoop& loop, std::shared_ptr<Disk> disk,
                           std::vector<Comparison> comparisons)
    : comparisons_(std::move(comparisons)),
      completer_(loop),
      helper_(loop, 1),
      disk_(std::move(disk)) {}

void ChangeMarker::submit(Io& io) {
  if (io.kind != IoKind::extents) return disk_->submit(io);
  waiting_.push_back(io);
  serve();
}

void ChangeMarker::serve() {
  while (!is_working_ && !waiting_.empty()) {
    const Io& next = waiting_.front();
    if (next.offset >= window_.offset && next.offset < window_.end()) {
      answer(*waiting_.pop_front());
    } else {
      const std::uint64_t begin = round_down(next.offset, kComparedAtOnce);
      const std::uint64_t size = std::max(geometry().size, next.offset + next.length);
      compare({begin, std::min(kComparedAtOnce, size - begin)});
    }
  }
}

void ChangeMarker::answer(Io& io) {
  const std::uint64_t end = std::min(io.offset + io.length, window_.end());
  auto stretch = std::ranges::upper_bound(stretches_, io.offset, {}, &Stretch::end);
  std::size_t count = 0;
  for (std::uint64_t position = io.offset; position < end && count < io.extents.size(); ++stretch) {
    Extent& extent = io.extents[count++] = stretch->state;
    extent.length = std::min(stretch->end, end) - position;
    position += extent.length;
  }
  io.extents = io.extents.first(count);
  completer_.finish_later(io, 0);
}

void ChangeMarker::compare(ByteRange window) {
  is_working_ = true;
  window_ = window;
  stretches_.clear();
  helper_.fetch(
      [comparisons = comparisons_, window] {
        std::vector<std::deque<ByteRange>> all;
        for (const Comparison& comparison : comparisons) {
          const std::vector<ByteRange> ranges = comparison(window);
          all.emplace_back(ranges.begin(), ranges.end());
        }
        return all;
      },
      [this](std::vector<std::deque<ByteRange>> all, const Error*) {
        differences_ = std::move(all);
        probe_from(window_.offset);
      });
}

void ChangeMarker::probe_from(std::uint64_t offset) {
  probe_.find_extents(*disk_, {offset, window_.end() - offset}, [this] { on_probed(); });
}

void ChangeMarker::on_probed() {
  if (probe_.error != 0) {
    window_ = {};
    completer_.finish_later(*waiting_.pop_front(), probe_.error);
  } else {
    std::uint64_t position = probe_.offset;
    for (const Extent& extent : probe_.extents)
      add_stretches(std::exchange(position, position + extent.length), extent);
    if (position < window_.end()) return probe_from(position);
  }
  is_working_ = false;
  serve();
}

void ChangeMarker::add_stretches(std::uint64_t offset, Extent extent) {
  for (const std::uint64_t end = offset + extent.length; offset < end;) {
    Stretch stretch{end, {.hole = extent.hole, .zero = extent.zero}};
    for (std::size_t number = 0; number < differences_.size(); ++number) {
      std::deque<ByteRange>& ahead = differences_[number];
      while (!ahead.empty() && ahead.front().end() <= offset) ahead.pop_front();
      const bool differs = !ahead.empty() && ahead.front().offset <= offset;
      if (!differs) stretch.state.unchanged |= 1U << number;
      if (!ahead.empty())
        stretch.end = std::min(stretch.end, differs ? ahead.front().end() : ahead.front().offset);
    }
    offset = stretches_.emplace_back(stretch).end;
  }
}

}  // namespace farblk
