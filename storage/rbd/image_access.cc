#include "storage/rbd/image_access.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk::rbd {
namespace {

// The keys of the shared object. docs/ceph.md has its format.
constexpr const char* kVersionKey = "version";
constexpr const char* kBeatsKey = "beats";
constexpr const char* kGatewayKey = "gateway";
constexpr const char* kOwnersKey = "lock-owners";
constexpr const char* kRecordKey = "claims";
constexpr const char* kFormatKey = "format";
constexpr std::uint64_t kSharedFormat = 1;

// Ceph spells a client's address in several ways, but each ends with the same random number.
std::string nonce_of(const std::string& address) {
  const std::string tail = address.substr(address.rfind('/') + 1);
  return tail.substr(0, tail.find(']'));
}

std::string version_text(std::uint64_t version) {
  return version == 0 ? "" : std::to_string(version);  // A missing key compares as empty.
}

}  // namespace

ImageAccess::ImageAccess(Address address)
    : address_(std::move(address)), reader_(std::make_shared<Connection>(address_, false)) {
  client_ = reader_->client;
  disk_id_ = reader_->disk_id;
  image_id_ = reader_->facts.id;
  size_ = reader_->facts.size;
}

std::string ImageAccess::action(std::string_view verb) const {
  return fmt::format("cannot {} {}", verb, printable(address_.to_string()));
}

std::string ImageAccess::record_object() const { return "farblk_claims." + image_id_; }

void ImageAccess::check_writable(const Connection& connection, const Address& address) {
  const std::string action = "cannot write to " + printable(address.to_string());
  if (!connection.facts.has_lock) {
    throw Error(EOPNOTSUPP, action, "without an exclusive lock, no gateway could be fenced",
                "run 'rbd feature enable IMAGE exclusive-lock', or export it with ro");
  }
  if (connection.facts.has_journal) {
    throw Error(EOPNOTSUPP, action, "its journal could hold writes that a reader does not see",
                "run 'rbd feature disable IMAGE journaling', or export it with ro");
  }
}

// Connections.

std::shared_ptr<Connection> ImageAccess::reader() const {
  const std::lock_guard lock(mutex_);
  return reader_;
}

std::shared_ptr<Connection> ImageAccess::writer() const {
  const std::lock_guard lock(mutex_);
  return writer_;
}

void ImageAccess::note_answer(bool was_write, int error) {
  ++completions_;
  if (was_write) is_full_ = error == ENOSPC || error == EDQUOT;
}

void ImageAccess::replace(std::shared_ptr<Connection>& place,
                          std::shared_ptr<Connection> successor) {
  const std::lock_guard lock(mutex_);
  if (auto former = std::exchange(place, std::move(successor)))
    replaced_.push_back(std::move(former));
}

void ImageAccess::close_unused() {
  std::vector<std::shared_ptr<Connection>> unused;  // They close after the lock is released.
  const std::lock_guard lock(mutex_);
  for (auto& connection : replaced_) {
    if (connection.use_count() == 1) unused.push_back(std::move(connection));
  }
  std::erase(replaced_, nullptr);
}

// A watch would tell us of changes. But whoever makes one waits for all watchers, even dead ones.
void ImageAccess::follow_image() {
  const std::lock_guard lock(following_);
  close_unused();
  try {
    std::optional<std::uint64_t> version;
    if (client_) {
      version = calling_ceph(action("reach"),
                             [&] { return client_->version_of("rbd_header." + image_id_); });
      if (version == header_version_) return;
    }
    auto fresh = std::make_shared<Connection>(address_, false, client_);
    if (fresh->disk_id != disk_id_) throw Error(ENOENT, "another image has its name");
    client_ = fresh->client;
    header_version_ = version;
    const std::uint64_t size = fresh->facts.size;
    replace(reader_, std::move(fresh));
    size_ = size;
  } catch (const Error& error) {
    header_version_.reset();
    if (error.code() == ESHUTDOWN) client_.reset();
    if (error.code() != ENOENT) throw;
    replace(reader_, nullptr);  // It would read zeroes where the objects were.
    throw Error(ENOENT, action("serve"), "it has been deleted or renamed",
                "give it its name back, or remove the export");
  }
}

// Terms.

Arbiter::Standing ImageAccess::look() {
  follow_image();
  const auto connection = reader();
  if (!address_.snapshot.empty() || !connection) return {};
  Values values = calling_ceph(action("read the claims of"),
                               [&] { return connection->client->read_values(record_object()); });
  if (parse_number(values[kFormatKey]).value_or(0) > kSharedFormat) {
    throw Error(EPROTO, action("read the claims of"), "a later release of farblk has stored them",
                "upgrade this gateway");
  }
  Standing standing{.gateway = values[kGatewayKey],
                    .version = parse_number(values[kVersionKey]).value_or(0),
                    .beats = parse_number(values[kBeatsKey]).value_or(0)};
  if (!values[kRecordKey].empty())
    standing.record = StateRecord::parse(values[kRecordKey], "Ceph's object " + record_object());
  return standing;
}

// Such as qemu with the image open. Its writes are no less precious than ours.
void ImageAccess::refuse_foreign_owner(const std::string& known_owners) {
  const std::string nonce = nonce_of(former_owner_);
  if (former_owner_.empty() || std::ranges::count(split(known_owners, ' '), nonce) != 0) return;
  if (std::ranges::count(term_->image->watchers(), nonce, nonce_of) == 0) return;
  throw Error(EBUSY, action("write to"),
              fmt::format("the Ceph client at {} has its lock", printable(former_owner_)),
              "stop that program");
}

// The lock's owner is noted before the record is taken. So if we pause and another gateway
// overtakes us, our break names the wrong owner, and fails.
bool ImageAccess::begin_term(std::uint64_t version) {
  term_ = std::make_shared<Connection>(address_, true);
  if (term_->disk_id != disk_id_)
    throw Error(ENOENT, action("write to"), "another image has its name now");
  check_writable(*term_, address_);
  return calling_ceph(action("take over"), [&] {
    former_owner_ = term_->image->lock_owner();
    Values values = term_->client->read_values(record_object());
    if (values[kVersionKey] != version_text(version)) return false;
    refuse_foreign_owner(values[kOwnersKey]);
    version_ = version;
    const std::string owners = nonce_of(term_->client->address()) + " " + nonce_of(former_owner_);
    if (!write_in_term({{kFormatKey, std::to_string(kSharedFormat)},
                        {kVersionKey, version_text(version + 1)},
                        {kGatewayKey, local_hostname()},
                        {kOwnersKey, owners}})) {
      return false;
    }
    ++version_;
    return true;
  });
}

// A gateway that thaws after its entry has expired could still land its writes. This waits for the
// monitors once more, so the takeover goes on meanwhile.
void ImageAccess::prolong_blocklisting(const std::string& owner) {
  constexpr std::uint32_t kYear = 365 * 24 * 3600;
  errands_.submit([client = term_->client, owner] {
    try {
      client->blocklist(owner, kYear);
    } catch (const std::system_error& error) {
      log::warning(
          "the Ceph client at {} stays blocklisted for an hour only: {}; make sure that it is dead",
          owner, error.code().message());
    }
  });
}

void ImageAccess::fence_others() {
  calling_ceph(action("take over"), [&] {
    const std::string owner = term_->image->lock_owner();
    if (!owner.empty() && owner != former_owner_)
      throw Error(EAGAIN, action("take over"), "another Ceph client has just taken its lock");
    if (!owner.empty()) {
      term_->image->break_lock(owner);
      prolong_blocklisting(owner);
    }
    term_->image->take_lock();
    // The blocklist entry may be the work of a gateway that got no further.
    term_->client->catch_up();
    if (const auto connection = reader()) connection->client->catch_up();
  });
  replace(writer_, term_);
}

bool ImageAccess::write_in_term(const Values& values) {
  if (!term_ || term_->is_shut_out) return false;
  try {
    return calling_ceph(action("store the claims of"), [&] {
      return term_->client->write_values(record_object(), kVersionKey, version_text(version_),
                                         values);
    });
  } catch (const Error& error) {
    if (error.code() == ESHUTDOWN) return false;  // That is how Ceph says "blocklisted".
    throw;
  }
}

bool ImageAccess::beat() {
  if (!write_in_term({{kBeatsKey, std::to_string(++beats_)}})) return false;
  follow_image();
  return true;
}

bool ImageAccess::save(const StateRecord& record) {
  if (!write_in_term({{kVersionKey, version_text(version_ + 1)}, {kRecordKey, record.serialize()}}))
    return false;
  ++version_;
  return true;
}

void ImageAccess::end_term() {
  replace(writer_, nullptr);
  term_.reset();
  close_unused();
}

}  // namespace farblk::rbd
