// Stands in for ReplayDisk, and breaks one of its rules.
#pragma once

#include <list>

#include "client/remote/replay_log.h"

namespace farblk::sim {

enum class ReplayMistake : std::uint8_t {
  none,
  keeps_before_the_answer,
  trusts_pieces_from_before,
  retires_too_much,
  overlooks_fua,
  overlooks_zeroes,
  overlooks_trims,
  lets_writes_overlap,
  cuts_beneath_failed_writes,
  keeps_its_own_ledger,
  denies_gaps,
};

class CarelessReplayDisk final : public Disk {
 public:
  CarelessReplayDisk(std::shared_ptr<Disk> disk, ReplayLog& log, ReplayMistake mistake)
      : log_(log), mistake_(mistake), disk_(std::move(disk)) {}

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }
  std::string_view holdup(TimePoint since) const override { return disk_->holdup(since); }

  // It never orders writes, so its user must overlap them only to show that mistake.
  void submit(Io& io) override {
    Watched& request = requests_.emplace_back();
    request.stand_in_for<Watched>(io, *this);
    request.era = log_.era();
    if (modifies(io.kind) && mistake_ == keeps_before_the_answer)
      std::ignore = log_.keep(request, request.era);
    disk_->submit(request);
  }

 private:
  using enum ReplayMistake;
  friend Relay<CarelessReplayDisk>;
  struct Watched : Relay<CarelessReplayDisk> {
    std::uint64_t era = 0;
  };
  struct Copy : Io {
    std::vector<std::byte> bytes;
  };

  bool overlooks(const Io& write) const {
    return mistake_ == keeps_before_the_answer || (mistake_ == overlooks_fua && write.fua) ||
           (mistake_ == overlooks_zeroes && write.kind == IoKind::zero) ||
           (mistake_ == overlooks_trims && write.kind == IoKind::trim);
  }

  // That ledger knows only the application's flushes, so it has writes that the mapping takes for
  // flushed.
  void enter_in_own_ledger(const Io& request) {
    if (request.kind == IoKind::flush) return own_ledger_.clear();
    if (!modifies(request.kind)) return;
    Copy& copy = own_ledger_.emplace_back();
    copy.bytes.assign(request.data, request.data + request.length);
    copy.kind = request.kind;
    copy.fua = request.fua;
    copy.offset = request.offset;
    copy.length = request.length;
    copy.data = copy.bytes.data();
  }

  void restore_copies() {
    if (log_.mode() != ReplayLog::Mode::keeping || log_.has_unflushed_writes()) return;
    for (const Copy& copy : own_ledger_) std::ignore = log_.keep(copy, log_.era());
  }

  void on_done(Watched& request) {
    if (request.kind == IoKind::flush && request.error == 0 && mistake_ == retires_too_much)
      log_.after_flush(log_.before_flush());
    if (mistake_ == trusts_pieces_from_before) {
      // As if the replay had dealt with it.
      request.fua |= std::exchange(request.era, log_.era()) != log_.era();
    }
    if (modifies(request.kind) && request.error != 0 && mistake_ == cuts_beneath_failed_writes) {
      request.fua = true;
      std::ignore = log_.keep(request, log_.era());
    }
    if (mistake_ == keeps_its_own_ledger) restore_copies();
    if (modifies(request.kind) && request.error == 0 &&
        (request.era != log_.era() || (!overlooks(request) && !log_.keep(request, request.era)))) {
      request.era = log_.era();
      return disk_->submit(request);
    }
    if (mistake_ == keeps_its_own_ledger && request.error == 0) enter_in_own_ledger(request);
    if (mistake_ == denies_gaps && !log_.is_complete()) log_.after_flush(log_.before_flush());
    Io& original = *request.original;
    const int error = request.error;
    requests_.remove_if([&](const Watched& other) { return &other == &request; });
    original.finish(error);
  }

  ReplayLog& log_;
  ReplayMistake mistake_;
  std::list<Watched> requests_;
  std::list<Copy> own_ledger_;
  std::shared_ptr<Disk> disk_;
};

}  // namespace farblk::sim
