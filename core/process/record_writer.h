#pragma once

#include "core/loop/offload.h"
#include "core/process/state_file.h"

namespace farblk {

// Keeps one record of a StateFiles up to date from a loop, which it never blocks. One write runs at
// a time. Of the changes that are made meanwhile, only the newest is written after it.
class RecordWriter {
 public:
  RecordWriter(EventLoop& loop, std::shared_ptr<StateFiles> files, std::string name);

  // Says what the store is known to hold, so that writing the same again can be skipped.
  void assume_stored(const StateRecord& record) { stored_text_ = record.serialize(); }
  // Whether exactly this is stored, with no other write to follow.
  bool holds(const StateRecord& record) const;

  // `done` runs from the loop, once this change or a newer one has been written or has failed.
  void save(StateRecord record, Done done) { request(std::move(record), std::move(done)); }
  void remove(Done done) { request(std::nullopt, std::move(done)); }

  // Queues the waiting write now, behind the running one, so that nobody else's can come between
  // them. Only for a store with one thread, and as the last call.
  void queue_last_write() {
    if (!awaiting_next_.empty()) start_next();
  }
  bool is_idle() const { return offloader_.is_idle(); }

 private:
  void request(std::optional<StateRecord> record, Done done);
  void start_next();

  std::shared_ptr<StateFiles> files_;
  std::string name_;
  std::string stored_text_;          // Empty if that is unknown.
  std::optional<StateRecord> next_;  // Empty to remove the record.
  std::vector<Done> awaiting_next_;
  Offloader offloader_;
};

}  // namespace farblk
