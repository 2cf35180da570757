#include "storage/rbd/errand.h"

#include <thread>

#include "storage/rbd/blocklist.h"
#include "storage/rbd/seal.h"

namespace farblk::rbd {
namespace {

// Counted in answers, so that a pause of the cluster does not look like one of the gateway.
constexpr int kLooksAtSilentOwner = 80;
constexpr std::chrono::milliseconds kBetweenLooks{50};

// Returns once the lock is free, or with an owner that can do the work.
void make_way(Connection& connection, const SharedObject& shared, Values first) {
  Client& client = *connection.client;
  for (int looks = 0;; ++looks) {
    const auto owner = client.locker_of(connection.header_object());
    Values record = shared.read();
    if (!owner || record[keys::kBeats] != first[keys::kBeats]) return;
    if (record[keys::kVersion] != first[keys::kVersion]) looks = 0;  // A takeover is under way.
    first = record;
    if (looks == kLooksAtSilentOwner) {
      if (!is_gateway(record, owner->address)) return;
      depose(shared, owner->address);
      client.catch_up();
      return client.break_lock(connection.header_object(), *owner);
    }
    std::this_thread::sleep_for(kBetweenLooks);
  }
}

void run_under_seal(Connection& connection, const std::function<void()>& work) {
  const SharedObject shared(connection.client, connection.facts.id);
  Values record = shared.read();
  if (record.empty()) return work();  // It has never had a gateway.
  make_way(connection, shared, std::move(record));
  const Seal seal(connection);
  const bool was_intact = !seal.is_broken();
  const auto seal_again = [&] {
    if (was_intact && connection.has_lock()) seal.release_lock();
  };
  try {
    work();
  } catch (...) {
    seal_again();
    throw;
  }
  seal_again();
}

}  // namespace

void run_errand(Address address, const std::string& disk_id, const std::string& action,
                const std::function<void(Connection&)>& work) {
  address.snapshot.clear();
  Connection connection(address, true);
  if (!disk_id.empty() && connection.disk_id != disk_id)
    throw Error(ENOENT, action, "another image has its name now");
  calling_ceph(action, [&] { run_under_seal(connection, [&] { work(connection); }); });
}

}  // namespace farblk::rbd
