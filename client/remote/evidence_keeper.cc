#include "client/remote/evidence_keeper.h"

#include "core/log.h"

namespace farblk {

Expectation EvidenceKeeper::expectation() const {
  return {.disk_id = current_.disk_id,
          .size = current_.size,
          .has_unflushed_writes = ledger_.has_unflushed_writes(),
          .cache_epoch = current_.cache_epoch,
          .was_writable = current_.writable,
          .generation = current_.generation};
}

Evidence EvidenceKeeper::after_open(const OpenReply& granted, AccessMode mode) const {
  Evidence fresh = current_;
  fresh.opened = true;
  fresh.disk_id = granted.disk_id;
  fresh.size = granted.geometry.size;
  fresh.block_size = std::max(granted.geometry.block_size, current_.opened ? fresh.block_size : 1);
  fresh.writable = !granted.geometry.read_only && mode != AccessMode::read_only;
  fresh.cache_epoch = granted.cache_epoch;
  fresh.generation = granted.generation;
  fresh.has_gateways = granted.has_gateways;
  return fresh;
}

void EvidenceKeeper::store(const Evidence& fresh, const Done& done) {
  last_stored_ = fresh;
  last_stored_.owed_flush_error = ledger_.owed_flush_error();
  home_ ? home_->store(last_stored_, lifeline_.guard(done)) : done(nullptr);
}

void EvidenceKeeper::store_owed_flush_error(const std::string& export_name) {
  if (last_stored_.owed_flush_error == ledger_.owed_flush_error()) return;
  store(last_stored_, [export_name](const Error* error) {
    if (error == nullptr) return;
    log::error("export {}: a restart of the mapping may forget a failed flush: {}", export_name,
               error->what());
  });
}

void EvidenceKeeper::remove(Done done) {
  const auto home = std::exchange(home_, nullptr);
  home ? home->remove(std::move(done)) : done(nullptr);
}

}  // namespace farblk
