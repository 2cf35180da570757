#include "storage/rbd/term.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/rbd/blocklist.h"
#include "storage/rbd/seal.h"

namespace farblk::rbd {
namespace {

std::string version_text(std::uint64_t version) {
  return version == 0 ? "" : std::to_string(version);  // A missing key compares as empty.
}

}  // namespace

Term::Term(std::shared_ptr<Connection> connection, std::string name)
    : connection_(std::move(connection)),
      shared_(connection_->client, connection_->facts.id),
      name_(std::move(name)),
      own_address_(connection_->client->address()) {}

Term::~Term() {
  if (!has_begun_) return;
  try {
    const bool has_lock = has_taken_lock_ && connection_->has_lock();
    shared_.note_ended(own_address_);
    if (has_lock) Seal(*connection_).release_lock();
  } catch (const std::system_error& error) {
    // The next term treats us as dead.
    log::debug("cannot end the term on {} in order: {}", name_, error.code().message());
  }
}

// Such as qemu with the image open. Its writes are no less precious than ours.
void Term::refuse_foreign_owner(Values& record) const {
  if (!former_owner_ || is_gateway(record, former_owner_->address)) return;
  const std::string owner = printable(former_owner_->address);
  if (!former_owner_->cookie.starts_with("auto ")) {
    throw Error(EBUSY, "cannot write to " + name_,
                fmt::format("the Ceph client at {} has locked it by hand", owner),
                "see 'rbd lock ls' and 'rbd lock rm'");
  }
  if (std::ranges::count(connection_->image->watchers(), nonce_of(owner), nonce_of) == 0) return;
  throw Error(EBUSY, "cannot write to " + name_,
              fmt::format("the Ceph client at {} has its lock", owner), "stop that program");
}

// The lock's owner and our predecessors are noted before the record is taken. So if we pause and
// another gateway overtakes us, we do nothing against that one.
bool Term::begin(std::uint64_t version) {
  former_owner_ = connection_->client->locker_of(connection_->header_object());
  Values record = shared_.read();
  if (record[keys::kVersion] != version_text(version)) return false;
  refuse_foreign_owner(record);
  predecessors_ = addresses_in(record[keys::kWriters]);
  Addresses writers = predecessors_;
  writers.push_back(own_address_);
  const std::string owners =
      nonce_of(own_address_) + " " + (former_owner_ ? nonce_of(former_owner_->address) : "");
  Values changes{{keys::kFormat, std::to_string(kSharedFormat)},
                 {keys::kVersion, version_text(version + 1)},
                 {keys::kGateway, local_hostname()},
                 {keys::kOwners, owners},
                 {keys::kSealedOwners, owners},
                 {keys::kWriters, list_of(writers)}};
  if (!Seal::is_kept_in(record)) changes.insert({{keys::kSeal, ""}, {keys::kBypassed, ""}});
  // From here on, the record knows that client as one of ours.
  if (former_owner_ && !is_gateway(record, former_owner_->address)) changes[keys::kBypassed] = "1";
  version_ = version;
  has_begun_ = write(changes);
  ++version_;
  return has_begun_;
}

bool Term::fence_others() {
  Client& client = *connection_->client;
  const auto check_owner = [&] {
    auto owner = client.locker_of(connection_->header_object());
    if (owner && (!former_owner_ || owner->client != former_owner_->client)) {
      throw Error(EAGAIN, "cannot take over " + name_,
                  "another Ceph client has just taken its lock");
    }
    return owner;
  };
  // A free lock proves nothing: whoever broke it has fenced its owner for an hour at best.
  if (const auto owner = check_owner();
      owner && std::ranges::count(predecessors_, owner->address) == 0) {
    predecessors_.push_back(owner->address);
  }
  for (const std::string& address : predecessors_) depose(shared_, address);
  client.catch_up();  // The entry may be the work of a gateway that got no further.

  const Seal seal(*connection_);
  const auto owner = check_owner();
  const bool was_bypassed = seal.is_broken();
  if (was_bypassed && !write({{keys::kBypassed, "1"}}))
    throw Error(EAGAIN, "cannot take over " + name_, "another gateway was quicker");
  if (owner) client.break_lock(connection_->header_object(), *owner);
  connection_->image->take_lock();
  has_taken_lock_ = true;
  seal.note_lock_taken();
  return was_bypassed;
}

bool Term::write(const Values& values) {
  if (connection_->is_shut_out) return false;
  try {
    return shared_.write_if(keys::kVersion, version_text(version_), values);
  } catch (const std::system_error& error) {
    if (error.code().value() == ESHUTDOWN) return false;  // That is how Ceph says "blocklisted".
    throw;
  }
}

bool Term::beat(std::uint64_t beats) { return write({{keys::kBeats, std::to_string(beats)}}); }

bool Term::save(const StateRecord& record) {
  const bool is_saved = write({{keys::kVersion, version_text(version_ + 1)},
                               {keys::kRecord, record.serialize()},
                               {keys::kBypassed, ""}});
  if (is_saved) ++version_;
  return is_saved;
}

}  // namespace farblk::rbd
