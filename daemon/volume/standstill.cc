#include "daemon/volume/standstill.h"

#include <algorithm>

#include <fmt/format.h>

#include <deque>

#include "block/call.h"
#include "core/loop/join.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kPatienceWithReplay{20};
constexpr Duration kReplayRecheck = std::chrono::milliseconds(20);

struct Subject {
  std::shared_ptr<Volume> volume;
  std::shared_ptr<Disk> view;
  // It goes through the sync queue, and so fails if any sync has: the file may then lack answered
  // writes.
  Call call;
};

Error lack_of_writes(const LostWriter& writer) {
  return {EAGAIN, "the disk may lack answered writes",
          fmt::format(
              "the server has lost its cache, and the disk's writer ({}) has not sent them again",
              printable(describe_claimant(writer.claimant))),
          "wait until that mapping is open; or give them up, with 'farblk resume' there or with "
          "'farblk set exports/NAME/release_claim 1'"};
}

}  // namespace

// Flush, close the gates, wait for the started writes, and flush again. The first flush does most
// of the work while writes still go on, which keeps the pause short.
class Standstills::Standstill {
 public:
  Standstill(Standstills& owner, std::deque<Subject> subjects, Reached reached,
             LostWrites lost_writes)
      : owner_(owner),
        subjects_(std::move(subjects)),
        reached_(std::move(reached)),
        lost_writes_(lost_writes),
        began_at_(owner.loop_.now()),
        recheck_(owner.loop_, [this] { await_lost_writes(); }) {
    recheck_.start({});
  }

  // Its release ends the standstill.
  Handle handle() {
    return {this, lifeline_.guard([](Standstill* standstill) { standstill->end(); })};
  }

  bool is_over() const { return has_ended_ && !is_flushing_; }

 private:
  void end() {
    has_ended_ = true;
    reached_ = nullptr;
    recheck_.cancel();
    holds_.clear();
    owner_.sweep_.schedule();
  }

  void await_lost_writes() {
    for (const Subject& subject : subjects_) {
      const auto writer = subject.volume->claims().lost_writer();
      if (!writer || lost_writes_ == LostWrites::ignore) continue;
      if (writer->holds && !owner_.loop_.has_passed(kPatienceWithReplay, began_at_))
        return recheck_.start(kReplayRecheck);
      const Error failure = lack_of_writes(*writer);
      return std::exchange(reached_, {})({}, &failure);
    }
    flush_all();
  }

  void flush_all() {
    is_flushing_ = true;
    Join all([this] { on_flushed(); });
    for (Subject& subject : subjects_) subject.call.flush(*subject.view, all.add_part());
  }

  void on_flushed() {
    is_flushing_ = false;
    if (has_ended_) return owner_.sweep_.schedule();
    int error = 0;
    for (const Subject& subject : subjects_) error = std::max(error, subject.call.error);
    if (error == 0 && holds_.empty()) return close_gates();
    if (error == 0) {
      for (const Subject& subject : subjects_) subject.volume->claims().note_standstill();
      return std::exchange(reached_, {})(closed_at_, nullptr);
    }
    holds_.clear();
    const Error failure(error, "the disk cannot be flushed", errno_text(error),
                        "writes may be lost; see 'farblk status'");
    std::exchange(reached_, {})({}, &failure);
  }

  void close_gates() {
    closed_at_ = owner_.loop_.now();
    Join all_drained(lifeline_.guard([this] {
      if (!has_ended_) flush_all();
    }));
    for (const Subject& subject : subjects_)
      holds_.push_back(
          subject.volume->stack().gate().quiesce(owner_.loop_, all_drained.add_part()));
  }

  Standstills& owner_;
  std::deque<Subject> subjects_;
  std::vector<Gate::Hold> holds_;
  Reached reached_;
  LostWrites lost_writes_;
  bool is_flushing_ = false, has_ended_ = false;
  TimePoint began_at_, closed_at_;
  Timer recheck_;
  Lifeline lifeline_;
};

Standstills::Standstills(EventLoop& loop)
    : loop_(loop),
      sweep_(loop, [this] { all_.remove_if([](const auto& one) { return one.is_over(); }); }) {}

Standstills::~Standstills() = default;

Standstills::Handle Standstills::begin(const std::vector<std::shared_ptr<Volume>>& volumes,
                                       Reached reached, LostWrites lost_writes) {
  std::deque<Subject> subjects;
  for (const auto& volume : volumes) {
    Subject& subject = subjects.emplace_back();
    subject.volume = volume;
    subject.view = volume->stack().open_ungated(loop_);
  }
  return all_.emplace_back(*this, std::move(subjects), std::move(reached), lost_writes).handle();
}

}  // namespace farblk
