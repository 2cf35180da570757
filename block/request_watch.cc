#include "block/request_watch.h"

#include <map>

#include "core/log.h"
#include "core/text.h"

namespace farblk {

// One line for each place at which requests wait, and then a pause.
void RequestWatch::report() {
  struct Group {
    const Entry* oldest = nullptr;
    std::size_t count = 0;
  };
  std::map<std::string_view, Group> by_place;
  while (!unreported_.empty() && loop_.now() - unreported_.front().since >= limit_) {
    Entry& entry = unreported_.front();
    ++by_place.try_emplace(locate_(entry), Group{&entry}).first->second.count;
    reported_.push_back(entry);
  }
  for (const auto& [place, group] : by_place) {
    const Io& io = *group.oldest->io;
    const std::string range = fmt::format(" of {} at {}", format_size(io.length), io.offset);
    log::warning("{}: slow request: after {:.1f} s, a {}{} is waiting for {}{}", label_,
                 std::chrono::duration<double>(loop_.now() - group.oldest->since).count(),
                 name_of(io.kind), io.kind == IoKind::flush ? "" : range, place,
                 group.count > 1 ? fmt::format(", and so are {} more", group.count - 1) : "");
  }
  if (!by_place.empty())
    return next_look_.start(std::max<Duration>(limit_, std::chrono::seconds(1)));
  if (!unreported_.empty()) next_look_.start(unreported_.front().since + limit_ - loop_.now());
}

}  // namespace farblk
