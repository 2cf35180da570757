#include "daemon/volume/standstill.h"

#include <fmt/format.h>

#include <deque>

#include "core/text.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kPatienceWithReplay{20};
constexpr Duration kReplayRecheck = std::chrono::milliseconds(20);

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
class Standstills::Standstill : public std::enable_shared_from_this<Standstill> {
 public:
  Standstill(Standstills& owner, std::vector<Subject> subjects, Reached reached)
      : owner_(owner),
        subjects_(std::move(subjects)),
        reached_(std::move(reached)),
        began_at_(owner.loop_.now()),
        recheck_(owner.loop_, [this] { await_lost_writes(); }) {
    for (std::size_t i = 0; i < subjects_.size(); ++i) {
      Flush& flush = flushes_.emplace_back();
      flush.standstill = this;
      flush.kind = IoKind::flush;
      flush.done = [](Io& io) { static_cast<Flush&>(io).standstill->on_flushed(io.error); };
    }
  }

  void start() { recheck_.start({}); }

  void end() {
    has_ended_ = true;
    reached_ = nullptr;
    recheck_.cancel();
    holds_.clear();
    owner_.sweep_.schedule();
  }
  bool is_over() const { return has_ended_ && flushes_out_ == 0; }

 private:
  struct Flush : Io {
    Standstill* standstill = nullptr;
  };

  void await_lost_writes() {
    for (const Subject& subject : subjects_) {
      const auto writer = subject.volume->claims().lost_writer();
      if (!writer || !subject.awaits_lost_writes) continue;
      if (writer->holds && !owner_.loop_.has_passed(kPatienceWithReplay, began_at_))
        return recheck_.start(kReplayRecheck);
      const Error failure = lack_of_writes(*writer);
      return std::exchange(reached_, {})({}, &failure);
    }
    flush_all();
  }

  void flush_all() {
    flushes_out_ = subjects_.size();
    for (std::size_t i = 0; i < subjects_.size(); ++i) subjects_[i].view->submit(flushes_[i]);
  }

  void on_flushed(int error) {
    if (error != 0) error_ = error;
    if (--flushes_out_ != 0) return;
    if (has_ended_) return owner_.sweep_.schedule();
    if (error_ == 0 && holds_.empty()) return close_gates();
    if (error_ == 0) {
      for (const Subject& subject : subjects_) subject.volume->claims().note_standstill();
      return std::exchange(reached_, {})(closed_at_, nullptr);
    }
    holds_.clear();
    const Error failure(error_, "the disk cannot be flushed", errno_text(error_),
                        "writes may be lost; see 'farblk status'");
    std::exchange(reached_, {})({}, &failure);
  }

  void close_gates() {
    closed_at_ = owner_.loop_.now();
    gates_draining_ = subjects_.size();
    for (const Subject& subject : subjects_) {
      holds_.push_back(subject.gate->quiesce(owner_.loop_, [weak = weak_from_this()] {
        const auto self = weak.lock();
        if (self && !self->has_ended_ && --self->gates_draining_ == 0) self->flush_all();
      }));
    }
  }

  Standstills& owner_;
  std::deque<Flush> flushes_;
  std::vector<Subject> subjects_;
  std::vector<Gate::Hold> holds_;
  Reached reached_;
  std::size_t flushes_out_ = 0, gates_draining_ = 0;
  int error_ = 0;
  bool has_ended_ = false;
  TimePoint began_at_, closed_at_;
  Timer recheck_;
};

Standstills::Standstills(EventLoop& loop)
    : loop_(loop),
      sweep_(loop, [this] { all_.remove_if([](const auto& one) { return one->is_over(); }); }) {}

Standstills::~Standstills() = default;

Standstills::Subject Standstills::subject_for(std::shared_ptr<Volume> volume) {
  Gate* gate = &volume->gate();
  auto view = volume->open(loop_);
  return {std::move(volume), gate, std::move(view)};
}

Standstills::Handle Standstills::begin(std::vector<Subject> subjects, Reached reached) {
  Standstill& standstill = *all_.emplace_back(
      std::make_shared<Standstill>(*this, std::move(subjects), std::move(reached)));
  standstill.start();
  return {&standstill, [weak = standstill.weak_from_this()](Standstill*) {
            if (const auto ended = weak.lock()) ended->end();
          }};
}

}  // namespace farblk
