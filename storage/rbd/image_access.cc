#include "storage/rbd/image_access.h"

#include <fmt/format.h>

#include "core/text.h"
#include "storage/rbd/seal.h"

namespace farblk::rbd {

ImageAccess::ImageAccess(Address address)
    : address_(std::move(address)), reader_(std::make_shared<Connection>(address_, false)) {
  client_ = reader_->client;
  disk_id_ = reader_->disk_id;
  image_id_ = reader_->facts.id;
  note_size(reader_->facts.size);
}

std::string ImageAccess::name() const { return printable(address_.to_string()); }

std::string ImageAccess::action(std::string_view verb) const {
  return fmt::format("cannot {} {}", verb, name());
}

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

std::string ImageAccess::problem() const {
  if (blocklist_.has_short_entry()) {
    return "the blocklist entry of a former gateway will expire, and can be renewed only then; "
           "give Ceph's user the right mon 'allow command \"osd blocklist\" with blocklistop=rm'";
  }
  const std::lock_guard lock(mutex_);
  if (size_before_shrink_ == 0) return {};
  return fmt::format(
      "it was cut down from {} bytes, and the data past the cut is lost; check it, then write "
      "'auto' to the export's resize attribute",
      size_before_shrink_);
}

// The size.

void ImageAccess::note_size(std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  if (size < latest_size_) {
    size_before_shrink_ = std::max(size_before_shrink_, latest_size_);
    holds_growth_back_ = true;
  }
  latest_size_ = size;
  size_ = holds_growth_back_ ? std::min(size, size_.load()) : size;
}

void ImageAccess::show_growth() {
  const std::lock_guard lock(mutex_);
  holds_growth_back_ = false;
  size_ = latest_size_;
}

void ImageAccess::accept_shrink() {
  const std::lock_guard lock(mutex_);
  size_before_shrink_ = 0;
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

// In a term, Ceph then refuses the reads as soon as anyone has broken the lock.
std::shared_ptr<Connection> ImageAccess::for_reading() const {
  const std::lock_guard lock(mutex_);
  return writer_ && !writer_->is_shut_out ? writer_ : reader_;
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

// Every deletion changes the header before any data goes, except that of a pool. An image without
// a lock only loses its name first.
bool ImageAccess::is_current(const Connection& connection) const {
  Client& client = *connection.client;
  return connection.header_version &&
         client.version_of(connection.header_object()) == connection.header_version &&
         client.has_pool(connection.facts.data_pool) &&
         (connection.facts.has_lock || client.version_of("rbd_id." + address_.image));
}

bool ImageAccess::has_its_name() const {
  return client_->version_of("rbd_id." + address_.image).has_value();
}

void ImageAccess::renew_reader() {
  std::optional<std::uint64_t> version;
  const auto is_unchanged = [&] {
    const auto present = reader();
    if (present && is_current(*present) && has_its_name()) return true;
    version = client_->version_of("rbd_header." + image_id_);
    return false;
  };
  if (client_ && calling_ceph(action("reach"), is_unchanged)) return;
  auto fresh = std::make_shared<Connection>(address_, false);
  if (fresh->disk_id != disk_id_) throw Error(ENOENT, "another image has its name");
  if (!fresh->client->has_pool(fresh->facts.data_pool)) throw Error(ENOENT, "its data has gone");
  client_ = fresh->client;
  fresh->header_version = version;
  replace(reader_, std::move(fresh));
}

// A watch would tell us of changes. But whoever makes one waits for all watchers, even dead ones.
void ImageAccess::follow_image() {
  const std::lock_guard lock(following_);
  close_unused();
  try {
    renew_reader();
  } catch (const Error& error) {
    if (error.code() == ESHUTDOWN && std::exchange(client_, nullptr))
      Connection::drop_shared_client(address_);
    if (error.code() != ENOENT) throw;
    replace(reader_, nullptr);  // It would read zeroes where the objects were.
    throw Error(ENOENT, action("serve"), "it has been deleted, renamed or migrated",
                "give it its name back, or remove the export");
  }
  // The owner of the lock knows of a shrink before the header does.
  const auto owner = writer();
  if (owner && owner->is_shut_out) return;
  note_size(
      calling_ceph(action("reach"), [&] { return (owner ? owner : reader())->image->size(); }));
}

// Reads.

// Returns whether it still has the lock. Until then, all changes to the image pass through it.
bool ImageAccess::confirm_writer(Connection& connection) {
  try {
    if (!connection.is_shut_out && connection.has_lock() &&
        connection.client->has_pool(connection.facts.data_pool)) {
      const std::lock_guard lock(following_);
      note_size(connection.image->size());
      return true;
    }
  } catch (const std::system_error& error) {
    if (error.code().value() != ESHUTDOWN) throw;
  }
  connection.is_shut_out = true;
  return false;
}

// Our writers do not know yet that the term is over, and must not see another program's data.
void ImageAccess::refuse_reads_if_bypassed(Connection& connection) const {
  const auto former = writer();
  if (former && former->is_shut_out && Seal(connection).is_broken())
    throw Error(kNotServedHere, action("read"), "another program has taken its lock");
}

bool ImageAccess::confirm_reads(Connection& used) {
  return calling_ceph(action("read"), [&] {
    if (used.is_writable) return confirm_writer(used);
    if (!used.is_shut_out && is_current(used)) {
      refuse_reads_if_bypassed(used);
      return true;
    }
    follow_image();
    return false;
  });
}

// Terms.

Values ImageAccess::read_record(const Connection& connection) {
  const SharedObject shared(connection.client, image_id_);
  Values record = calling_ceph(action("read the claims of"), [&] { return shared.read(); });
  if (parse_number(record[keys::kFormat]).value_or(0) > kSharedFormat) {
    throw Error(EPROTO, action("read the claims of"), "a later release of farblk has stored them",
                "upgrade this gateway");
  }
  blocklist_.consider(shared, record);
  return record;
}

Arbiter::Standing ImageAccess::look() {
  follow_image();
  const auto connection = reader();
  if (!address_.snapshot.empty() || !connection) return {};
  Values record = read_record(*connection);
  Standing standing{.gateway = record[keys::kGateway],
                    .version = parse_number(record[keys::kVersion]).value_or(0),
                    .beats = parse_number(record[keys::kBeats]).value_or(0)};
  if (!record[keys::kRecord].empty()) {
    standing.record =
        StateRecord::parse(record[keys::kRecord],
                           "Ceph's object " + SharedObject(connection->client, image_id_).name());
  }
  return standing;
}

bool ImageAccess::begin_term(std::uint64_t version) {
  auto connection = std::make_shared<Connection>(address_, true);
  if (connection->disk_id != disk_id_)
    throw Error(ENOENT, action("write to"), "another image has its name now");
  check_writable(*connection, address_);
  return calling_ceph(action("take over"),
                      [&] { return term_.emplace(std::move(connection), name()).begin(version); });
}

bool ImageAccess::fence_others() {
  const bool was_bypassed = calling_ceph(action("take over"), [&] {
    const bool result = term_->fence_others();
    if (const auto connection = reader()) connection->client->catch_up();
    return result;
  });
  replace(writer_, term_->connection());
  return was_bypassed;
}

bool ImageAccess::beat() {
  const auto is_ours = [&] {
    return term_->beat(++beats_) && confirm_writer(*term_->connection());
  };
  if (!term_ || !calling_ceph(action("store the claims of"), is_ours)) return false;
  follow_image();
  return true;
}

bool ImageAccess::save(const StateRecord& record) {
  return term_ && calling_ceph(action("store the claims of"), [&] { return term_->save(record); });
}

void ImageAccess::end_term() {
  replace(writer_, nullptr);
  term_.reset();
  close_unused();
}

}  // namespace farblk::rbd
