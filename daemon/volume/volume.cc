#include "daemon/volume/volume.h"

#include <algorithm>

#include "block/filters/sector_disk.h"
#include "core/log.h"
#include "core/text.h"
#include "daemon/volume/gateway.h"

namespace farblk {
namespace {

std::shared_ptr<SharedRecord> shared_record_of(const std::shared_ptr<ManagedStorage>& storage) {
  Arbiter* arbiter = storage->arbiter();
  if (arbiter == nullptr) return nullptr;
  return std::make_shared<SharedRecord>(std::shared_ptr<Arbiter>(storage, arbiter));
}

}  // namespace

Volume::Volume(EventLoop& control, const std::shared_ptr<StateFiles>& files,
               std::shared_ptr<ManagedStorage> storage, const StoredVolume& stored, Duration grace,
               std::uint32_t sector_size, std::function<void()> on_out_of_reach)
    : control_(control),
      files_(files),
      storage_(std::move(storage)),
      sector_size_(sector_size),
      syncs_(control, files, stored.id),
      shared_record_(shared_record_of(storage_)),
      record_(control, shared_record_ ? shared_record_ : files, stored.id, !shared_record_),
      claims_(control, record_, storage_->cache_id(), grace, stored.record),
      on_out_of_reach_(std::move(on_out_of_reach)),
      stack_({.base = base(),
              .is_on_storage = true,
              .durability = std::bind_front(&SyncQueue::make_durable, &syncs_),
              .writes_through = &claims_.writes_through()}) {
  syncs_.load_error(stored.sync_error);
  if (shared_record_) {
    claims_.follow(stored.shared_record, control.now());
    start_gateway(false);
  } else if (!storage_->geometry().read_only) {
    claims_.take_over(stored.record, control.now());
  }
}

Volume::~Volume() = default;

void Volume::start_gateway(bool has_term) {
  gateway_ = std::make_unique<Gateway>(
      claims_, *shared_record_,
      Gateway::Setup{id(), storage_->own_id(), is_out_of_reach_, on_out_of_reach_, has_term});
}

void Volume::take_over_state(const StoredVolume& stored) {
  syncs_.load_error(stored.sync_error);
  if (!gateway_) claims_.take_over(stored.record, control_.now());
}

bool Volume::was_called(const std::string& earlier_id) const {
  return earlier_id == id() ||
         (id() == storage_->id() && std::ranges::count(storage_->former_ids(), earlier_id) != 0);
}

Geometry Volume::geometry() const {
  return sector_size_ == 0 ? storage_->geometry()
                           : with_sectors(storage_->geometry(), sector_size_);
}

Stack::Base Volume::base() const {
  return {[storage = storage_](EventLoop& loop) { return storage->open(loop); }, sector_size_};
}

// A client may have unflushed writes from before the disk has moved to a storage without a cache.
Uuid Volume::cache_epoch() const {
  return storage_->has_cache() || record_.notes.placement.is_known() ? claims_.cache_epoch()
                                                                     : Uuid();
}

std::shared_ptr<void> Volume::hold_term(const Done& held) {
  if (!gateway_) {
    held(nullptr);
    return nullptr;
  }
  return gateway_->hold_term([held](const ClaimResult& result) {
    if (!result.denial) return held(nullptr);
    const Error refusal(EBUSY, "this gateway cannot take it over", result.denial->reason);
    held(&refusal);
  });
}

std::uint64_t Volume::term() const { return gateway_ ? gateway_->term() : 0; }

void Volume::replace_storage(const NextStorage& arrival, const std::string& present_place,
                             Done done) {
  Placement& placement = notes().placement;
  replacement_ = std::make_unique<Replacement>(Replacement{arrival, placement, std::move(done)});
  placement = {arrival.storage->own_id(), arrival.place, present_place, placement.moves + 1,
               arrival.names};
  notes().fingerprint.reset();
  claims_.move_to_cache(arrival.storage->cache_id());
  commit_replacement();
}

void Volume::again_after(Duration delay, void (Volume::*step)()) {
  control_.after(delay, lifeline_.guard(std::bind_front(step, this)));
}

// A write of the record that fails may have taken effect all the same. So there is no way back, and
// no client writes until one has succeeded. Only a new term ends that: it begins with the record.
void Volume::commit_replacement() {
  if (term() != replacement_->arrival.term) {
    notes().placement = replacement_->before;
    claims_.move_to_cache(storage_->cache_id());
    const Error deposed(kNotServedHere, "this gateway has been deposed", "the copy may lack writes",
                        "keep both storages until 'farblk status' shows where the disk is");
    return std::exchange(replacement_, nullptr)->done(&deposed);
  }
  claims_.store([this](const Error* error) {
    if (error == nullptr) return again_after({}, &Volume::leave_record);
    log::error("disk {}: {} (still trying)", id(), error->what());
    again_after(std::chrono::seconds(1), &Volume::commit_replacement);
  });
}

// From a file to a file, the record stays where it is.
void Volume::leave_record() {
  const std::shared_ptr<ManagedStorage>& storage = replacement_->arrival.storage;
  if (!gateway_ && storage->arbiter() == nullptr) return finish_replacement();
  if (claims_.is_storing()) return again_after(std::chrono::milliseconds(1), &Volume::leave_record);
  const auto former = std::move(gateway_);
  is_out_of_reach_ = false;
  shared_record_ = shared_record_of(storage);
  record_.move_to(control_, shared_record_ ? shared_record_ : files_);
  claims_.move_to_record(shared_record_ != nullptr);
  if (former) former->refuse_waiters({Denial::Kind::try_again, "the disk is just being moved"});
  store_new_record();
}

void Volume::store_new_record() {
  claims_.store([this](const Error* error) {
    if (error == nullptr) return finish_replacement();
    log::error("disk {}: {} (still trying)", id(), error->what());
    const auto again = [this](const Error*) {
      again_after(std::chrono::seconds(1), &Volume::store_new_record);
    };
    if (error->code() != kNotServedHere) return again(nullptr);
    arbiter_calls_.emplace(control_, shared_record_->helpers())
        .offload([arbiter = shared_record_->arbiter] { begin_sole_term(*arbiter); }, again);
  });
}

void Volume::finish_replacement() {
  const auto replacement = std::exchange(replacement_, nullptr);
  const std::uint32_t block_size = geometry().block_size;
  storage_ = replacement->arrival.storage;
  if (geometry().block_size != block_size) sector_size_ = block_size;
  vitals = {};
  stack_.gate().set_write_mark();  // Or its new stamp would look like another program's write.
  if (shared_record_) start_gateway(true);
  stack_.rebuild(base(),
                 lifeline_.guard_on(control_, [done = replacement->done] { done(nullptr); }));
}

void Volume::acquire_claim(ClaimRequest request, Claims::Answer answer) {
  gateway_ ? gateway_->acquire(std::move(request), std::move(answer))
           : claims_.acquire(std::move(request), std::move(answer));
}

void Volume::release_claims(const Done& done) {
  if (claims_.keeps_record()) return claims_.release_all(done);
  // The stored claims may then be those of another daemon.
  if (!gateway_) throw Error(EROFS, "cannot release the claim", "this daemon only reads the disk");
  throw Error(EROFS, "cannot release the claim", "this gateway only stands by",
              "do it on the one that serves; if that is dead, wait for the grace period");
}

void Volume::accept_hosts(const std::string& name, const Done& done) {
  const auto term = std::make_shared<std::shared_ptr<void>>();
  *term = hold_term([this, term, name, done](const Error* refusal) {
    if (refusal != nullptr) return done(refusal);
    if (HostBook trial = claims_.hosts(); !claims_.keeps_record() || trial.accept(name) == 0) {
      const Error needless(ESRCH, "cannot accept a host",
                           name.empty() ? "none is refused" : "none of that name is refused",
                           "'farblk status' shows those that are");
      return done(&needless);
    }
    claims_.change_hosts([&](HostBook& hosts) { hosts.accept(name); },
                         [term, done](const Error* error) { done(error); });
  });
}

void Volume::drop_waiters() {
  claims_.drop_waiters();
  if (gateway_) gateway_->drop_waiters();
}

bool Volume::is_writable() const {
  return gateway_ ? !storage_->geometry().read_only : claims_.keeps_record();
}

bool Volume::is_served_elsewhere() const { return gateway_ && !gateway_->is_serving(); }

bool Volume::has_writer_elsewhere() const { return gateway_ && gateway_->sees_writer_elsewhere(); }

bool Volume::may_have_grown_to(std::uint64_t size) {
  return gateway_ && geometry().size < size && !gateway_->has_rechecked_size(size);
}

std::string Volume::sync_error() const {
  const std::string fault = storage_->fault();
  return fault.empty() && syncs_.error() != 0 ? errno_text(syncs_.error()) : fault;
}

std::string Volume::problem(const std::vector<LoopDevice>& loops) const {
  if (gateway_ && !gateway_->problem().empty()) return gateway_->problem();
  if (!claims_.rolling_back_to().empty()) {
    return "a rollback has not finished, so nobody gets the disk; if that lasts, see the log, and "
           "run 'farblk snapshot rollback' again";
  }
  if (std::string of_storage = storage_->problem(loops); !of_storage.empty()) return of_storage;
  if (vitals.is_written_by_another) {
    return "another program has written to it, so what its writer has cached may be wrong; unmap "
           "and check it, then write 1 to the export's accept_disk attribute";
  }
  if (std::ranges::count(claims_.hosts().all(), HostBook::Bar::lost_writes, &HostBook::Host::bar) !=
      0) {
    return "a host is refused, since the server has lost writes that it had not flushed; unmount "
           "the disk there, run 'farblk export accept', and check its filesystem";
  }
  if (vitals.is_pool_full || stack_.fullness().is_full(control_.now())) {
    return "its pool is full, so writes that need room wait or fail; delete snapshots, trim disks "
           "or enlarge the pool";
  }
  return {};
}

std::vector<std::pair<std::string, std::string>> Volume::further_attributes() const {
  if (!gateway_) return {};
  return {{"gateway_role", gateway_->is_serving() ? "serving" : "standby"},
          {"gateway_host", gateway_->latest_host()}};
}

}  // namespace farblk
