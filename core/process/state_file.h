// Small records that must survive a crash.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "core/loop/helpers.h"
#include "farblk/types.h"

namespace farblk {

// Named values, stored as text with a format version and a checksum. See docs/internals/formats.md.
class StateRecord {
 public:
  void set(const std::string& key, std::string value) { values_[key] = std::move(value); }
  void set(const std::string& key, std::uint64_t value) { set(key, std::to_string(value)); }
  void erase(const std::string& key) { values_.erase(key); }
  bool has(const std::string& key) const { return values_.contains(key); }
  // These throw if the key is missing or malformed.
  const std::string& text(const std::string& key) const;
  std::uint64_t number(const std::string& key) const;
  Uuid uuid(const std::string& key) const;

  std::string serialize() const;
  // Throws if `text` is damaged or from a later release. `origin` names it in messages.
  static StateRecord parse(std::string_view text, std::string origin);
  [[noreturn]] void reject(std::string_view why) const;

 private:
  std::string origin_;
  std::map<std::string, std::string> values_;
};

// A change has been made, and everyone sees it, but a power cut could still undo it.
struct NotDurable : Error {
  using Error::Error;
};

// Any thread, but one at a time for each name. Every call may block, and throws on failure.
class StateFiles {
 public:
  explicit StateFiles(std::size_t most_threads = 1)
      : helpers_(std::make_shared<Helpers>(most_threads)) {}
  virtual ~StateFiles() = default;
  virtual std::optional<StateRecord> load(const std::string& name) = 0;
  // Atomic and durable when it returns.
  virtual void save(const std::string& name, const StateRecord& record) = 0;
  virtual void remove(const std::string& name) = 0;
  virtual std::vector<std::string> names() { return {}; }
  virtual std::string place_of(const std::string& name) const { return name; }  // For messages.

  // The threads on which a loop has those calls made. If the files hang, they use up only these.
  const std::shared_ptr<Helpers>& helpers() const { return helpers_; }

 private:
  std::shared_ptr<Helpers> helpers_;
};

// One file per record, in a folder that must exist.
class StateDirectory final : public StateFiles {
 public:
  explicit StateDirectory(std::string path, std::size_t most_threads = 1)
      : StateFiles(most_threads), path_(std::move(path)) {}

  std::optional<StateRecord> load(const std::string& name) override;
  void save(const std::string& name, const StateRecord& record) override;
  void remove(const std::string& name) override;
  std::vector<std::string> names() override;
  std::string place_of(const std::string& name) const override { return path_ + "/" + name; }

  // Of the records whose names end so, what a killed process has left half written.
  void remove_drafts(std::string_view suffix);

 private:
  std::string path_;
};

void sync_folder(const std::string& path);  // Makes the changes to its names durable, or throws.
// Creates each missing folder on the way, the last for its owner alone.
void make_private_folder(const std::string& path);
// Any text as a file name that stays readable, and differs for different texts.
std::string to_file_name(std::string_view text);

}  // namespace farblk
