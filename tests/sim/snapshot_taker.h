// An operator's snapshot: the real standstill, and then a clone that takes its time.
#pragma once

#include <fmt/format.h>

#include "daemon/volume/standstill.h"
#include "tests/sim/server.h"
#include "tests/sim/user.h"

namespace farblk::sim {

class SnapshotTaker {
 public:
  struct Shortcuts {
    bool leaves_gate_open = false, passes_sync_queue_by = false, overlooks_lost_writes = false;
  };

  // `owner` was promised the writes that have been answered by now.
  SnapshotTaker(World& world, SimServer& server, const Medium& medium, User& owner,
                Shortcuts shortcuts)
      : world_(world), server_(server), medium_(medium), owner_(owner) {
    if (owner.medium() == &medium) promised_ = owner.answered_writes();
    std::vector<Standstills::Subject> subjects;
    subjects.push_back(server.standstills().subject_for(server.offer()->volume));
    if (shortcuts.leaves_gate_open) subjects[0].gate = &unused_gate_;
    subjects[0].awaits_lost_writes = !shortcuts.overlooks_lost_writes;
    if (shortcuts.passes_sync_queue_by)
      subjects[0].view = server.volume().storage().open(server.control());
    world.after({}, &server.control(), life_,
                [this, shared = std::make_shared<decltype(subjects)>(std::move(subjects))] {
                  standstill_ = server_.standstills().begin(std::move(*shared),
                                                            [this](TimePoint, const Error* error) {
                                                              at_start_ = medium_.cached;
                                                              error != nullptr ? end() : clone(0);
                                                            });
                });
  }

  bool has_ended() const { return has_ended_; }
  bool has_succeeded() const { return has_succeeded_; }

 private:
  // A reflink shares what is on the disk, so it misses a page that a failed sync has left clean.
  void clone(std::size_t block) {
    if (block == kBlocks) return check();
    copy_[block] = medium_.dirty[block] ? medium_.cached[block] : medium_.stable[block];
    world_.after(world_.up_to(10ms), &server_.control(), life_, [=, this] { clone(block + 1); });
  }

  void check() {
    for (std::size_t block = 0; block < kBlocks; ++block) {
      if (medium_.cached[block].serial != at_start_[block].serial)
        world_.report(fmt::format("corruption: block {} changed during a snapshot", block));
    }
    owner_.check_holds("a snapshot", copy_, promised_);
    has_succeeded_ = true;
    end();
  }

  void end() {
    standstill_.reset();
    has_ended_ = true;
  }

  World& world_;
  SimServer& server_;
  const Medium& medium_;
  User& owner_;
  User::Serials promised_{};
  Contents at_start_{}, copy_{};
  Gate unused_gate_;
  Standstills::Handle standstill_;
  bool has_ended_ = false, has_succeeded_ = false;
  Life life_ = new_life();
};

}  // namespace farblk::sim
