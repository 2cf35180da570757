#include "daemon/volume/standstill.h"

#include <deque>

#include "core/text.h"

namespace farblk {

// Flush, close the gates, wait for the started writes, and flush again. The first flush does most
// of the work while writes still go on, which keeps the pause short.
class Standstills::Standstill : public std::enable_shared_from_this<Standstill> {
 public:
  Standstill(Standstills& owner, std::vector<Subject> subjects, Reached reached)
      : owner_(owner), subjects_(std::move(subjects)), reached_(std::move(reached)) {
    for (std::size_t i = 0; i < subjects_.size(); ++i) {
      Flush& flush = flushes_.emplace_back();
      flush.standstill = this;
      flush.kind = IoKind::flush;
      flush.done = [](Io& io) { static_cast<Flush&>(io).standstill->on_flushed(io.error); };
    }
  }

  void flush_all() {
    flushes_out_ = subjects_.size();
    for (std::size_t i = 0; i < subjects_.size(); ++i) subjects_[i].view->submit(flushes_[i]);
  }

  void end() {
    has_ended_ = true;
    reached_ = nullptr;
    holds_.clear();
    owner_.sweep_.schedule();
  }
  bool is_over() const { return has_ended_ && flushes_out_ == 0; }

 private:
  struct Flush : Io {
    Standstill* standstill = nullptr;
  };

  void on_flushed(int error) {
    if (error != 0) error_ = error;
    if (--flushes_out_ != 0) return;
    if (has_ended_) return owner_.sweep_.schedule();
    if (error_ == 0 && holds_.empty()) return close_gates();
    if (error_ == 0) return std::exchange(reached_, {})(closed_at_, nullptr);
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
  TimePoint closed_at_;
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
  standstill.flush_all();
  return {&standstill, [](Standstill* ended) { ended->end(); }};
}

}  // namespace farblk
