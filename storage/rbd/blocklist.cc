#include "storage/rbd/blocklist.h"

#include <algorithm>

#include "core/log.h"

namespace farblk::rbd {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t kYear = 365 * 24 * 3600;
constexpr std::uint32_t kForGood = 10 * kYear;  // Ceph has no entry without an end.
constexpr auto kSilenceOfAFormerWriter = 2s;
constexpr auto kBetweenRoutineChecks = 60s;

enum class Listing : std::uint8_t { missing, short_lived, lasting };

Listing listing_of(const std::map<std::string, std::time_t>& blocklist,
                   const std::string& address) {
  const auto entry = blocklist.find(address);
  if (entry == blocklist.end()) return Listing::missing;
  return entry->second > std::time(nullptr) + kYear ? Listing::lasting : Listing::short_lived;
}

// Ceph's 'profile rbd' allows adding entries, but not removing them.
bool try_to_unblock(Client& client, const std::string& address) {
  try {
    client.remove_from_blocklist(address);
    return true;
  } catch (const std::system_error& error) {
    if (error.code().value() != EACCES && error.code().value() != EPERM) throw;
    return false;
  }
}

std::string signs_of_life(Values& record) {
  return record[keys::kVersion] + " " + record[keys::kBeats];
}

// Returns whether an entry is left that will expire.
bool check_entries(const SharedObject& shared, Values& record, bool is_silent) {
  Client& client = shared.client();
  const auto blocklist = client.blocklist();
  const auto is_still_silent = [&] {
    Values now = shared.read();
    return is_silent && signs_of_life(now) == signs_of_life(record);
  };
  bool has_short_entry = false;
  for (const std::string& address : addresses_in(record[keys::kDeposed])) {
    const Listing listing = listing_of(blocklist, address);
    if (listing == Listing::missing) client.add_to_blocklist(address, kForGood);
    if (listing == Listing::short_lived && is_still_silent()) depose(shared, address);
    has_short_entry |= listing != Listing::lasting;
  }
  // Another program has broken its lock, and no gateway has taken over since.
  for (const std::string& address : addresses_in(record[keys::kWriters])) {
    if (listing_of(blocklist, address) != Listing::missing && is_still_silent())
      depose(shared, address);
  }
  return has_short_entry;
}

}  // namespace

void depose(const SharedObject& shared, const std::string& address) {
  if (addresses_in(address).empty()) throw std::system_error(EINVAL, std::generic_category());
  Client& client = shared.client();
  // Not after a look at the list: the monitors log that, and then rest before their next commit.
  client.add_to_blocklist(address, kForGood);
  const Listing listing =
      listing_of(client.blocklist(), address);  // Another's may have been first.
  shared.note_deposed(address);  // If we die in the next step, another gateway finishes it.
  if (listing == Listing::lasting) return;
  if (listing == Listing::missing || try_to_unblock(client, address))
    client.add_to_blocklist(address, kForGood);
}

void BlocklistKeeper::consider(const SharedObject& shared, Values record) {
  const Clock::time_point now = Clock::now();
  if (std::exchange(signs_of_life_, signs_of_life(record)) != signs_of_life(record))
    heard_at_ = now;
  const bool is_silent = now - heard_at_ >= kSilenceOfAFormerWriter;
  const bool has_silent_writer = is_silent && !record[keys::kWriters].empty();
  const auto rest = std::clamp<Clock::duration>((now - heard_at_) / 4, kSilenceOfAFormerWriter,
                                                kBetweenRoutineChecks);
  const bool is_due = has_short_entry() || deposed_ != record[keys::kDeposed] ||
                      (has_silent_writer && now - checked_at_ >= rest) ||
                      (!deposed_.empty() && now - checked_at_ >= kBetweenRoutineChecks);
  if (!is_due || findings_->is_busy) return;
  findings_->is_busy = true;
  checked_at_ = now;
  deposed_ = record[keys::kDeposed];
  thread_.submit([shared, record = std::move(record), is_silent, findings = findings_]() mutable {
    try {
      findings->has_short_entry = check_entries(shared, record, is_silent);
    } catch (const std::system_error& error) {
      log::debug("cannot check Ceph's blocklist: {}", error.code().message());
    }
    findings->is_busy = false;
  });
}

}  // namespace farblk::rbd
