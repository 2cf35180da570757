#include "daemon/volume/move_target.h"

#include <algorithm>

#include "block/sectors.h"
#include "core/log.h"
#include "core/text.h"
#include "daemon/volume/claim_accounts.h"

namespace farblk {

void MoveTarget::find() try {
  storages_.check_can_make(request_.target);
  storages_.check_lasts(request_.target);
  source_ = storages_.find(request_.target);
} catch (const Error& error) {
  if (error.code() != ENOENT) throw;
}

void MoveTarget::reserve() {
  open_or_make();
  if (!made_) refuse_if_taken();
  fit_size();
  link().save(*files_, storage_->own_id());
  if (!storage_->has_lasting_id())
    StorageLink{request_.volume_id, 0}.save(*files_, StorageLink::id_of_path(request_.target));
  if (!request_.has_lasting_id) link().save(*files_, StorageLink::id_of_path(request_.place));
  if (Arbiter* arbiter = storage_->arbiter()) take_term(*arbiter);
}

void MoveTarget::open_or_make() {
  try {
    if (source_) storage_ = source_->open(request_.options);
  } catch (const Error& error) {
    if (error.code() != ENOENT) throw;
  }
  if (storage_) return;
  const auto disk = storages_.prepare({.target = request_.target,
                                       .size = request_.geometry.size,
                                       .preallocate = request_.preallocates});
  disk->begin();
  made_ = disk;
  disk->finish();
  disk->publish();
  source_ = storages_.find(request_.target);
  storage_ = source_->open(request_.options);
}

void MoveTarget::refuse_if_taken() {
  const std::string action = "cannot use " + printable(request_.target);
  if (storage_->own_id() == request_.storage_id) throw Error(EINVAL, action, "the disk is on it");
  if (storage_->geometry().read_only) throw Error(EROFS, action, "it is read-only");
  const auto earlier = StorageLink::load(*files_, storage_->own_id());
  if (earlier && earlier->volume_id == link().volume_id && earlier->move == link().move)
    return;  // An attempt at this very move has left it.
  const auto record =
      storage_->arbiter() != nullptr ? storage_->arbiter()->look().record : std::nullopt;
  if (record && ClaimAccounts::lists_others_as_attached(*record, {}) &&
      (!Placement::from(*record).is_known() ||
       Placement::from(*record).storage_id == storage_->own_id()))
    throw Error(EBUSY, action, "a gateway has a writer on it");
  if (request_.overwrites || (!record && storage_->looks_empty())) return;
  throw Error(EEXIST, action, "it is not empty",
              "name a new or empty one, or give up its data with --overwrite");
}

void MoveTarget::fit_size() {
  const std::string action = "cannot use " + printable(request_.target);
  const Geometry& wanted = request_.geometry;
  const std::uint32_t block = storage_->geometry().block_size;
  if (wanted.size % block != 0 || (wanted.block_size < kSectorUnit && block > wanted.block_size)) {
    throw Error(EINVAL, action,
                fmt::format("the disk is not made of its blocks of {} bytes", block),
                "export the disk without 'direct'");
  }
  if (const std::uint64_t size = storage_->geometry().size; size > wanted.size) {
    log::warning("{} is larger than the disk, which will grow to {}", request_.target,
                 format_size(size));
  } else if (size < wanted.size) {
    if (!storage_->image_file() && storage_->arbiter() == nullptr) {
      throw Error(ENOSPC, action,
                  fmt::format("it has {} bytes, and the disk has {}", size, wanted.size));
    }
    storage_->grow(wanted.size, false);
  }
  storage_->settle();
  storage_->refresh_size();
}

// Its record says where the disk still is, so no gateway serves it until the move has replaced
// that.
void MoveTarget::take_term(Arbiter& arbiter) {
  StateRecord record;
  record.set("disk", request_.volume_id);
  Placement{request_.storage_id, request_.place, "", request_.moves}.store_in(record);
  begin_sole_term(arbiter);
  if (!arbiter.save(record))
    throw Error(EBUSY, "cannot use " + printable(request_.target),
                "another gateway is at work on it");
}

void MoveTarget::confirm() {
  const std::string action = "cannot use " + printable(request_.target);
  if (Arbiter* arbiter = storage_->arbiter(); arbiter != nullptr && !arbiter->beat())
    throw Error(kNotServedHere, action, "Ceph has shut this daemon out");
  storage_->refresh_size();
  link().save(*files_, storage_->own_id());
}

void MoveTarget::release(bool discards) {
  const std::string id = storage_ ? storage_->own_id() : "";
  storage_.reset();
  source_.reset();
  const auto made = std::exchange(made_, nullptr);
  if (!made || !discards) return;
  made->discard();
  if (!id.empty()) StorageLink::remove(*files_, id);
  StorageLink::remove(*files_, StorageLink::id_of_path(request_.target));
}

}  // namespace farblk
