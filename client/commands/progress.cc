#include "client/commands/progress.h"

#include <unistd.h>

#include <utility>

#include "client/commands/table.h"
#include "core/log.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk::cli {

Progress::Progress() : is_on_terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::show(std::string_view activity, std::uint64_t done_bytes, std::uint64_t left_bytes) {
  const std::chrono::duration<double> time = Clock::now() - shown_at_;
  if (time.count() < (is_on_terminal_ ? 0.5 : 5)) return;
  shown_at_ = Clock::now();
  const std::uint64_t gain = done_bytes - std::min(done_bytes, shown_bytes_);
  shown_bytes_ = done_bytes;
  std::string line(activity);
  if (done_bytes + left_bytes != 0) {
    line += fmt::format(": {} done, {} left, {}", format_size(done_bytes), format_size(left_bytes),
                        format_throughput(static_cast<double>(gain) / time.count()));
  }
  if (!is_on_terminal_) return log::info("{}", line);
  has_line_ = write_all(STDERR_FILENO, "\r" + printable(line) + "\033[K");
}

void Progress::clear() {
  if (std::exchange(has_line_, false)) write_all(STDERR_FILENO, "\r\033[K");
}

}  // namespace farblk::cli
