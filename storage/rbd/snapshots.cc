#include "storage/rbd/snapshots.h"

#include "core/process/state_file.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/rbd/errand.h"

namespace farblk::rbd {
namespace {

constexpr const char* kLabelsKey = "labels";

std::string read_labels(const Connection& connection) {
  return connection.client->read_values(labels_object(connection.facts.id))[kLabelsKey];
}

StateRecord parse_labels(const Connection& connection, const std::string& text) {
  if (text.empty()) return {};
  return StateRecord::parse(text, "Ceph's object " + labels_object(connection.facts.id));
}

// Ceph makes it in one step. Its label comes first, so that no crash leaves it unknown.
class NewSnapshot final : public NewDisk {
 public:
  explicit NewSnapshot(DiskRecipe recipe) : recipe_(std::move(recipe)) {}

  void begin() override {}
  void copy_origin() override {
    const Address address = Address::parse(recipe_.target);
    const std::string action = "Ceph cannot make the snapshot " + printable(recipe_.target);
    run_errand(address, recipe_.origin->id(), action, [&](Connection& connection) {
      const auto present = connection.image->snapshots();
      if (std::ranges::count(present, address.snapshot, &Image::Snapshot::name) != 0)
        throw Error(EEXIST, action, "the image has one with that name", "see 'rbd snap ls'");
      set_label(connection, address.snapshot, recipe_.snapshot_label);
      const auto began = std::chrono::steady_clock::now();
      try {
        connection.image->create_snapshot(address.snapshot);
      } catch (const std::system_error& error) {
        if (error.code().value() != EEXIST) set_label(connection, address.snapshot, "");
        throw;
      }
      pause_ = std::chrono::steady_clock::now() - began;
      id_ = std::to_string(connection.image->snapshot_id(address.snapshot));
    });
  }
  std::string finish() override { return id_; }
  void publish() override {}
  void discard() override {
    if (!id_.empty()) remove_snapshot(recipe_.target, id_, recipe_.origin->id());
  }
  std::optional<Duration> own_pause() const override { return pause_; }

 private:
  DiskRecipe recipe_;
  std::string id_;
  Duration pause_{};
};

}  // namespace

std::string labels_object(const std::string& image_id) { return "farblk_snapshots." + image_id; }

std::shared_ptr<NewDisk> prepare_snapshot(DiskRecipe recipe) {
  return std::make_shared<NewSnapshot>(std::move(recipe));
}

// Another pool or cluster gives the same snapshot ids again, so the image must be the same too.
void remove_snapshot(const std::string& target, const std::string& snapshot_id,
                     const std::string& disk_id) {
  const Address address = Address::parse(target);
  const std::string action = "Ceph cannot remove the snapshot " + printable(target);
  run_errand(address, disk_id.substr(0, disk_id.find('@')), action, [&](Connection& connection) {
    try {
      const std::uint64_t id = connection.image->snapshot_id(address.snapshot);
      if (std::to_string(id) != snapshot_id) return;
      connection.image->remove_snapshot(id);
    } catch (const std::system_error& error) {
      if (error.code().value() == EBUSY)
        throw Error(EBUSY, action, "it is protected", "run 'rbd snap unprotect' first");
      if (error.code().value() != ENOENT) throw;
      return;
    }
    set_label(connection, address.snapshot, "");
  });
}

std::vector<FoundSnapshot> list_snapshots(const Connection& connection) {
  const auto present = connection.image->snapshots();
  if (present.empty()) return {};
  const StateRecord labels = parse_labels(connection, read_labels(connection));
  std::vector<FoundSnapshot> found;
  for (const Image::Snapshot& one : present) {
    const std::string key = to_file_name(one.name);
    found.push_back({one.name, std::to_string(one.id), labels.has(key) ? labels.text(key) : "",
                     microseconds_of(one.taken_at), labels.has(key)});
  }
  return found;
}

void set_label(const Connection& connection, const std::string& name, const std::string& label) {
  for (bool is_stored = false; !is_stored;) {
    const std::string before = read_labels(connection);
    StateRecord labels = parse_labels(connection, before);
    label.empty() ? labels.erase(to_file_name(name)) : labels.set(to_file_name(name), label);
    is_stored = connection.client->write_values(labels_object(connection.facts.id), kLabelsKey,
                                                before, {{kLabelsKey, labels.serialize()}});
  }
}

}  // namespace farblk::rbd
