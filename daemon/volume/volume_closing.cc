// The part of VolumeSet that closes volumes: flush, record that nothing is unflushed, and let go.
#include "core/log.h"
#include "core/text.h"
#include "daemon/volume/volume_member.h"

namespace farblk {
namespace {

// Each closing takes a thread, so only so many begin together. One that takes long stops counting,
// or disks that hang would keep the others from being flushed.
constexpr std::size_t kClosingsAtOnce = 64;
constexpr std::chrono::milliseconds kLongClosing{250};
constexpr std::chrono::milliseconds kUnusedCheckWhileStopping{10};

}  // namespace

void VolumeSet::close_all(std::function<void(bool)> done) {
  all_closed_ = std::move(done);
  all_safe_ = true;
  watch_.stop();
  for (auto next = members_.begin(); next != members_.end();) {
    Member& member = *next++->second;
    member.waiting_opens.clear();
    if (member.stage == Member::Stage::closing) continue;
    member.disk_calls.cancel();
    member.growth_calls.cancel();
    member.state_calls.cancel();
    if (member.stage != Member::Stage::opening) continue;
    member.volume ? void(member.stage = Member::Stage::in_use) : release_storage(member);
  }
  close_unused();
}

void VolumeSet::look_for_unused() {
  if (all_closed_ && members_.empty()) return std::exchange(all_closed_, {})(all_safe_);
  if (all_closed_) look_for_unused_.start(kUnusedCheckWhileStopping);
  to_close_.clear();
  for (const auto& [key, member] : members_) {
    if (member->stage == Member::Stage::in_use && member->is_unused()) to_close_.push_back(member);
  }
  start_closing_some();
}

void VolumeSet::start_closing_some() {
  if (control_.now() - recent_since_ > kLongClosing) {
    recent_since_ = control_.now();
    recent_closings_ = 0;
  }
  for (; !to_close_.empty() && recent_closings_ < kClosingsAtOnce; to_close_.pop_front()) {
    const auto member = to_close_.front().lock();
    if (!member || member->stage != Member::Stage::in_use || !member->is_unused()) continue;
    ++recent_closings_;
    // Another daemon may be writing to what we only read, so it is not ours to call clean.
    member->volume->claims().keeps_record() ? flush(*member) : release_storage(*member);
  }
}

void VolumeSet::flush(Member& member) {
  member.stage = Member::Stage::flushing;
  member.kind = IoKind::flush;
  member.done = [](Io& io) {
    auto& flushed = static_cast<Member&>(io);
    if (io.error != 0) {
      log::error("{}: cannot flush it: {}", flushed.opened_as.target, errno_text(io.error));
      flushed.set.all_safe_ = false;
    } else if (flushed.stage == Member::Stage::flushing) {
      flushed.volume->claims().mark_clean();
      if (flushed.volume->claims().lacks_fingerprint())
        return flushed.set.note_fingerprint(flushed);
    }
    flushed.set.store_claims(flushed);
  };
  if (!member.view) member.view = member.volume->open(control_);
  member.view->submit(member);
}

void VolumeSet::note_fingerprint(Member& member) {
  member.last_calls.fetch([storage = member.storage] { return take_fingerprint(*storage); },
                          [this, &member](std::optional<Fingerprint> fingerprint, const Error*) {
                            if (member.stage == Member::Stage::flushing)
                              member.volume->claims().notes().fingerprint = std::move(fingerprint);
                            store_claims(member);
                          });
}

void VolumeSet::store_claims(Member& member) {
  const auto go_on = [this, weak = member.weak_from_this()] {
    // Posted, because the volume cannot be destroyed from one of its own callbacks.
    control_.post([this, weak] {
      if (const auto alive = weak.lock()) finish_flushing(*alive);
    });
  };
  if (member.stage != Member::Stage::flushing) return go_on();
  member.volume->claims().store([this, &member, go_on](const Error* error) {
    if (error != nullptr && error->code() != kNotServedHere) {
      log::error("{}: {}", member.opened_as.target, error->what());
      all_safe_ = false;
    }
    go_on();
  });
}

void VolumeSet::finish_flushing(Member& member) {
  if (member.stage == Member::Stage::flushing_in_vain) {
    member.stage = Member::Stage::in_use;
  } else if (member.volume->claims().is_storing()) {
    store_claims(member);  // A grace period has ended meanwhile.
  } else {
    release_storage(member);
  }
}

// On a helper thread, because closing a file or device can wait for it too.
void VolumeSet::release_storage(Member& member) {
  member.stage = Member::Stage::closing;
  member.view.reset();
  member.volume.reset();
  if (member.storage) member.storage->stop();
  // No state file is touched any more, so another disk may have the id.
  if (!member.id.empty()) members_by_id_.erase(member.id);
  member.disk_calls.offload([last_reference = std::move(member.storage)] {},
                            [this, &member](const Error*) { forget(member); });
}

void VolumeSet::forget(Member& member) {
  const auto gone = std::move(members_.extract(member.key).mapped());
  gone->retry_waiting_opens();
  if (recent_closings_ != 0) --recent_closings_;
  start_closing_some();
}

}  // namespace farblk
