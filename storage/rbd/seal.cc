#include "storage/rbd/seal.h"

#include <fmt/format.h>

namespace farblk::rbd {
namespace {

constexpr const char* kHeld = "held";
constexpr const char* kLeaving = "leaving";

}  // namespace

bool Seal::is_kept_in(Values& record) {
  return record[keys::kSealedOwners] == record[keys::kOwners];
}

// The header also changes without the lock, as when a snapshot is protected or cloned.
std::string Seal::imprint() const {
  Client& client = *connection_.client;
  if (const auto version = client.version_of(object_map())) return fmt::format("map {}", *version);
  return fmt::format("header {}", client.version_of(connection_.header_object()).value_or(0));
}

// A gateway may take or release the lock meanwhile. In this order, neither looks like a stranger.
bool Seal::is_broken() const {
  Client& client = *connection_.client;
  Values record = shared_.read();
  while (true) {
    const std::string seal = record[keys::kSeal];
    const std::string present_imprint = imprint();
    const auto map_locker = client.locker_of(object_map());
    const auto locker = client.locker_of(connection_.header_object());
    record = shared_.read();
    if (record[keys::kSeal] != seal) continue;

    if (locker && !is_gateway(record, locker->address)) return true;
    if (!is_kept_in(record)) return false;
    if (!record[keys::kBypassed].empty()) return true;
    if (locker || seal.empty() || seal == kLeaving) return false;
    // A gateway's lock was broken. That of the object map is left, until anyone else takes it.
    if (seal == kHeld) return !map_locker || !is_gateway(record, map_locker->address);
    return seal != present_imprint;
  }
}

void Seal::note_lock_taken() const { shared_.write({{keys::kSeal, kHeld}}); }

void Seal::release_lock() const {
  shared_.write({{keys::kSeal, kLeaving}});
  connection_.image->release_lock();
  shared_.write_if(keys::kSeal, kLeaving, {{keys::kSeal, imprint()}});
}

}  // namespace farblk::rbd
