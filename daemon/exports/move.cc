#include "daemon/exports/move.h"

#include <algorithm>

#include "core/log.h"

namespace farblk {
namespace {

using namespace std::chrono_literals;
using enum MoveReport::State;

// For the last round. Storing the switch comes on top. It doubles after every few attempts, so that
// a move between slow disks ends too.
constexpr Duration kPatienceInStandstill = 700ms;
constexpr unsigned kAttemptsPerDoubling = 5, kMostDoublings = 6;
constexpr Duration kPatienceWithRecords = 30s, kPatienceWithTarget = 5s;
constexpr Duration kForEver = std::chrono::years(100);

MoveTarget::Request target_request(const ExportEntry& entry, const MoveRequest& request) {
  Volume& volume = *entry.exported->volume;
  ExportSpec spec = entry.spec;
  spec.move_to(entry.place_of_disk());
  spec.move_to(request.target);
  const Geometry geometry = volume.storage()->geometry();
  const bool is_thick =
      spec.no_trim && volume.vitals.space.value_or(Space()).allocated >= geometry.size;
  return {.target = request.target,
          .overwrites = request.overwrites,
          .preallocates = is_thick && !is_address(request.target),
          .options = {.direct = spec.direct, .id = spec.id, .patience = kLivePatience},
          .volume_id = volume.id(),
          .storage_id = volume.storage()->own_id(),
          .place = entry.place_of_disk(),
          .geometry = geometry,
          .moves = volume.notes().placement.moves,
          .has_lasting_id = volume.storage()->has_lasting_id()};
}

}  // namespace

Move::Move(const ExportParts& parts, const ExportEntry& entry, MoveRequest request, Done started)
    : parts_(parts),
      request_(std::move(request)),
      volume_(entry.exported->volume),
      keeps_allocated_(target_request(entry, request_).preallocates),
      target_(std::make_shared<MoveTarget>(parts.storages, parts.volumes.files(),
                                           target_request(entry, request_))),
      source_size_(volume_->storage()->geometry().size),
      failed_syncs_(volume_->syncs().failures()),
      foreign_writes_(volume_->vitals.foreign_writes),
      report_{.target = request_.target, .size = source_size_, .left_bytes = source_size_},
      started_(std::move(started)),
      patience_(parts.control, [this] { give_up_attempt(); }),
      leave_target_(parts.control, [this] { leave_hanging_target(); }),
      target_calls_(parts.control, 1),
      steps_(parts.control, "cannot move " + printable(request_.name)) {
  volume_->moving_to = request_.target;
  plan();
  steps_.run([this](const Error* error) {
    end(error);
    is_over_ = true;
  });
}

void Move::plan() {
  steps_.on_failure([this] { let_go_of_volume(); });
  steps_.then_await([this](const Done& next) { term_hold_ = volume_->hold_term(next); });
  steps_.then([this] {
    if (cancellation_) throw Error(*cancellation_);
    term_ = volume_->term();
  });
  steps_.then_aside([target = target_] { target->find(); });
  steps_.then([this] { refuse_target_of_others(); });
  steps_.on_failure_await([this](const Done& next) {
    target_calls_.offload(
        [target = target_, discards = !may_have_switched_] { target->release(discards); }, next);
  });
  steps_.then_aside([target = target_] { target->reserve(); });
  steps_.on_failure([this] { mirror_.reset(); });
  const auto is_idle = [this] {
    return (!mirror_ || mirror_->is_idle()) && target_calls_.is_idle();
  };
  steps_.on_failure_wait_for(is_idle, kForEver);
  steps_.then_await([this](const Done& next) { copy(next); });

  steps_.then_wait_for(is_idle, kForEver);
  steps_.then([this] { mirror_.reset(); });
  steps_.then_aside([target = target_] { target->release(false); });
  steps_.then_await([this](const Done& next) { parts_.changed([next] { next(nullptr); }); });
  steps_.then_wait_for([this] { return !awaits_records_ || are_records_stored(); },
                       kPatienceWithRecords);
  steps_.then([this] {
    if (!are_records_stored()) {
      log::warning(
          "export {}: its record still names the old storage, so keep that until 'farblk status' "
          "no longer says so",
          request_.name);
    }
    let_go_of_volume();
  });
}

// An export may also still name a storage that its disk has left, and would then follow ours.
void Move::refuse_target_of_others() const {
  if (cancellation_) throw Error(*cancellation_);
  const std::shared_ptr<Source>& source = target_->source();
  const auto has_it = [&](const auto& one) {
    const ExportEntry& entry = one.second;
    return !is_of(&entry) &&
           (entry.spec.target == request_.target || (source && entry.disk_key == source->key()));
  };
  if ((source && parts_.volumes.is_in_use(*source)) ||
      std::ranges::any_of(parts_.table.named(), has_it))
    throw Error(EBUSY, "cannot use " + printable(request_.target), "it is an export or a snapshot");
}

void Move::copy(const Done& next) {
  if (cancellation_) throw Error(*cancellation_);
  mirror_.emplace(parts_.control, volume_, *target_->storage(),
                  Mirror::Options{request_.bytes_per_second, target_->is_new(), keeps_allocated_},
                  Mirror::Events{[this] { try_to_switch(); },
                                 [this](const Error& error) { end_copying(&error); }});
  copied_ = next;
  report_.state = copying;
  log::info("export {}: moving it to {}", request_.name, request_.target);
  std::exchange(started_, {})(nullptr);
}

// A snapshot or a clone that has begun would be of the old storage, so the switch waits for it.
void Move::try_to_switch() {
  if (lock_ || !target_calls_.is_idle() || parts_.volumes.is_in_use(*target_->source())) return;
  try {
    lock_ = parts_.locks.lock({.name = request_.name,
                               .covers_snapshots = true,
                               .volume = volume_.get(),
                               .has_volume_alone = true});
  } catch (const Error&) {
    return;
  }
  target_calls_.offload([target = target_] { target->confirm(); },
                        [this](const Error* error) {
                          if (!copied_) return;
                          if (error != nullptr) return end_copying(error);
                          standstill_ = parts_.standstills.begin(
                              {volume_}, std::bind_front(&Move::on_standstill, this));
                        });
}

void Move::on_standstill(TimePoint since, const Error* error) {
  if (error != nullptr) return end_copying(error);
  still_since_ = since;
  const unsigned doublings = std::min(attempts_++ / kAttemptsPerDoubling, kMostDoublings);
  patience_.start(since + kPatienceInStandstill * (1 << doublings) - parts_.control.now());
  mirror_->finish([this] { switch_over(); });
}

void Move::give_up_attempt() {
  log::info("export {}: the end of its move takes too long, so its writes go on for now",
            request_.name);
  mirror_->carry_on();
  standstill_.reset();
  lock_.reset();
}

void Move::check_before_switch() const {
  if (volume_->storage()->geometry().size != source_size_)
    throw Error(ESTALE, "the copy is of no use", "the disk has changed its size");
  // Even if that has been cleared: the disk may have dropped a write that the copy has.
  if (volume_->syncs().failures() != failed_syncs_)
    throw Error(EIO, "the copy is of no use", "a sync of the disk has failed meanwhile");
  if (volume_->vitals.is_written_by_another || volume_->vitals.foreign_writes != foreign_writes_)
    throw Error(ESTALE, "the copy is of no use", "another program has written to the disk");
  if (volume_->term() != term_)
    throw Error(ESTALE, "the copy is of no use", "another gateway has served the disk meanwhile");
  if (!target_->storage()->problem(loop_devices()).empty() ||
      parts_.volumes.is_in_use(*target_->source()))
    throw Error(ESTALE, "cannot use the target", "it has been deleted, moved, cut down or opened");
}

void Move::switch_over() try {
  patience_.cancel();
  check_before_switch();
  NextStorage arrival{target_->storage(), request_.target, {}, term_};
  for (const ExportEntry* entry : parts_.table.named_for(volume_.get()))
    arrival.names.push_back(entry->spec.name);
  // Mappings were told whether their writes are durable, and whether there are other servers.
  const bool changes_terms =
      volume_->has_other_servers() != (arrival.storage->arbiter() != nullptr) ||
      volume_->storage()->can_be_fenced() != arrival.storage->can_be_fenced();
  report_.state = switching;
  may_have_switched_ = true;
  parts_.volumes.replace_storage(*volume_, *target_->source(), arrival,
                                 lifeline_.guard([this, changes_terms](const Error* error) {
                                   if (error != nullptr || !changes_terms)
                                     return end_copying(error);
                                   parts_.attachments.renew_terms(
                                       *volume_, lifeline_.guard([this] { end_copying(nullptr); }));
                                 }));
} catch (const Error& error) {
  end_copying(&error);
}

void Move::end_copying(const Error* error) {
  if (error == nullptr) report_.pause = parts_.control.now() - still_since_;
  report_.copied_bytes = mirror_->bytes_copied();
  report_.left_bytes = mirror_->bytes_left();
  patience_.cancel();
  standstill_.reset();
  lock_.reset();
  mirror_->stop();
  if (error != nullptr) leave_target_.start(kPatienceWithTarget);
  std::exchange(copied_, {})(error);
}

bool Move::cancel(const std::string& why) {
  if (may_have_switched_) return false;
  if (cancellation_) return true;
  cancellation_.emplace(ECANCELED, "the move has been cancelled", why);
  leave_target_.start(kPatienceWithTarget);
  if (copied_) end_copying(&*cancellation_);
  return true;
}

// It must not keep the operator from another attempt, nor the daemon from closing the disk.
void Move::leave_hanging_target() {
  let_go_of_volume();
  end(cancellation_ ? &*cancellation_ : steps_.failure());
}

bool Move::are_records_stored() const {
  return std::ranges::none_of(parts_.table.named_for(volume_.get()), [](const ExportEntry* entry) {
    return entry->origin == ExportOrigin::store && entry->place_of_disk() != entry->spec.target;
  });
}

void Move::let_go_of_volume() {
  term_hold_.reset();
  if (const auto volume = std::exchange(volume_, nullptr)) volume->moving_to.clear();
  parts_.volumes.close_unused();
}

void Move::end(const Error* error) {
  if (report_.has_ended()) return;
  report_.state = error == nullptr ? done : error->code() == ECANCELED ? cancelled : failed;
  if (error == nullptr) {
    return log::info(
        "export {}: moved to {}, with its writes held for {} ms; its old storage stays",
        request_.name, request_.target, report_.pause / 1ms);
  }
  report_.failure = *error;
  if (started_) return std::exchange(started_, {})(error);
  log::at(report_.state == failed ? LogLevel::error : LogLevel::info, "{}", error->what());
}

bool Move::is_of(const ExportEntry* entry) const {
  return !volume_ || (entry != nullptr && entry->exported && entry->exported->volume == volume_);
}

MoveReport Move::report() const {
  MoveReport now = report_;
  if (!copied_) return now;
  now.copied_bytes = mirror_->bytes_copied();
  now.left_bytes = mirror_->bytes_left();
  if (now.state == copying && mirror_->is_catching_up()) now.state = catching_up;
  return now;
}

}  // namespace farblk
