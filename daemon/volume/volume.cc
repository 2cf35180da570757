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
      stack_({.base = base(),
              .is_on_storage = true,
              .durability = std::bind_front(&SyncQueue::make_durable, &syncs_),
              .writes_through = &claims_.writes_through()}),
      commit_again_(control, [this] { commit_replacement(); }),
      state_calls_(control, files->helpers()) {
  syncs_.load_error(stored.sync_error);
  if (shared_record_) {
    gateway_ =
        std::make_unique<Gateway>(claims_, *shared_record_, id(), std::move(on_out_of_reach));
  } else if (!storage_->geometry().read_only) {
    claims_.take_over(stored.record, control.now());
  }
}

Volume::~Volume() = default;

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

void Volume::replace_storage(const std::shared_ptr<ManagedStorage>& replacement, std::string place,
                             Done done) {
  const std::string action = "cannot put the disk on " + printable(place);
  const Geometry present = storage_->geometry();
  const Geometry wanted = replacement->geometry();
  if (gateway_ || replacement->arbiter() != nullptr)
    throw Error(EOPNOTSUPP, action, "other daemons may offer one of the two");
  if (!is_writable() || wanted.read_only) throw Error(EROFS, action);
  if (wanted.size != present.size || (sector_size_ == 0 && wanted.block_size > present.block_size))
    throw Error(EINVAL, action, "it has another size, or larger blocks");

  state_calls_.offload(
      [files = files_, link = replacement->id(), own = id()] {
        StoredVolume::link(*files, link, own);
      },
      [this, replacement, place = std::move(place), done = std::move(done)](const Error* error) {
        if (error != nullptr) return done(error);
        notes().storage_id = replacement->id();
        notes().storage_place = place;
        notes().fingerprint.reset();
        claims_.move_to_cache(replacement->cache_id());
        replaced_ = [this, replacement, done] {
          storage_ = replacement;
          stack_.rebuild(base(), lifeline_.guard_on(control_, [done] { done(nullptr); }));
        };
        commit_replacement();
      });
}

// A write of the record that fails may have taken effect all the same. So there is no way back, and
// no client writes until one has succeeded.
void Volume::commit_replacement() {
  claims_.store([this](const Error* error) {
    if (error == nullptr) return std::exchange(replaced_, {})();
    log::error("disk {}: {} (still trying)", id(), error->what());
    commit_again_.start(std::chrono::seconds(1));
  });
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

void Volume::drop_waiters() {
  claims_.drop_waiters();
  if (gateway_) gateway_->drop_waiters();
}

bool Volume::is_writable() const {
  return gateway_ ? !storage_->geometry().read_only : claims_.keeps_record();
}

bool Volume::is_served_elsewhere() const { return gateway_ && !gateway_->is_serving(); }

bool Volume::is_out_of_reach() const { return gateway_ && gateway_->is_cut_off(); }

bool Volume::may_have_grown_to(std::uint64_t size) {
  return gateway_ && geometry().size < size && !gateway_->has_rechecked_size(size);
}

std::string Volume::sync_error() const {
  const std::string fault = storage_->fault();
  return fault.empty() && syncs_.error() != 0 ? errno_text(syncs_.error()) : fault;
}

std::string Volume::problem(const std::vector<LoopDevice>& loops) const {
  if (gateway_ && !gateway_->problem().empty()) return gateway_->problem();
  if (std::string of_storage = storage_->problem(loops); !of_storage.empty()) return of_storage;
  if (vitals.is_written_by_another) {
    return "another program has written to it, so what its writer has cached may be wrong; unmap "
           "and check it, then write 1 to the export's accept_disk attribute";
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
