#include "nvme/events.h"

#include <algorithm>

namespace farblk::nvme {
namespace {

struct Notice {
  std::uint32_t bit, code, log;
};
// In the order of Events::Kind.
constexpr std::array<Notice, 3> kNotices{
    {{1U << 8, NVME_AER_NOTICE_NS_CHANGED, NVME_LOG_LID_CHANGED_NS},
     {1U << 11, NVME_AER_NOTICE_ANA, NVME_LOG_LID_ANA},
     {1U << 31, NVME_AER_NOTICE_DISC_CHANGED, NVME_LOG_LID_DISCOVER}}};

}  // namespace

std::uint32_t Events::bit_of(Kind kind) { return kNotices.at(static_cast<std::size_t>(kind)).bit; }

void Events::set_mask(std::uint32_t mask) {
  mask_ = mask;
  deliver();
}

// With room for just one, a new request shows that the host has had the last event.
void Events::take_request(Command& request) {
  if (request_ != nullptr)
    return admin_.answer(request, refusal(NVME_SC_ASYNC_LIMIT, NVME_SCT_CMD_SPECIFIC));
  request_ = &request;
  report_echoes([events = events_](const Echo& echo) { return events > echo.events; });
  deliver();
}

void Events::drop_request() {
  if (request_ != nullptr) admin_.answer(*std::exchange(request_, nullptr), NVME_SC_ABORT_QUEUE);
}

void Events::raise(Kind kind) {
  State& state = states_.at(static_cast<std::size_t>(kind));
  state.is_due = true;
  ++state.count;
  deliver();
}

void Events::on_log_read(std::uint8_t log) {
  for (std::size_t index = 0; index < states_.size(); ++index)
    states_[index].is_resting &= kNotices[index].log != log;
  deliver();
}

void Events::deliver() {
  for (std::size_t index = 0; index < states_.size() && request_ != nullptr; ++index) {
    const Notice& notice = kNotices[index];
    State& state = states_[index];
    if (!state.is_due || state.is_resting || (mask_ & notice.bit) == 0) continue;
    state.is_due = false;
    state.is_resting = true;
    ++events_;
    admin_.answer(*std::exchange(request_, nullptr), kSuccess,
                  notice.log << 16 | notice.code << 8 | NVME_AER_NOTICE);
  }
}

void Events::await_echo(std::function<void()> done) {
  echoes_.push_back({std::move(done), events_, keep_alives_});
  raise(Kind::path_changed);
}

void Events::on_keep_alive() {
  report_echoes(
      [count = ++keep_alives_](const Echo& echo) { return count >= echo.keep_alives + 2; });
}

void Events::report_echoes(const std::function<bool(const Echo&)>& has_come) {
  std::list<Echo> due;
  due.splice(due.end(), echoes_, echoes_.begin(), std::ranges::find_if_not(echoes_, has_come));
  for (const Echo& echo : due) echo.done();
}

}  // namespace farblk::nvme
