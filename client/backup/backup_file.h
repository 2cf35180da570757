// A raw file that holds a snapshot, and the label beside it that says which.
//
// The file is never written to. Its next state is made in a draft, which takes its name in one step
// once it is complete and durable. docs/internals/formats.md has the label's format.
#pragma once

#include <stop_token>
#include <string>

#include "core/fd.h"
#include "core/process/lock_file.h"
#include "core/process/state_file.h"

namespace farblk {

// Each call may block, and throws. It has the file to itself, and removes an unfinished draft.
class BackupFile {
 public:
  struct Label {
    std::string snapshot_id, snapshot_name;
  };

  explicit BackupFile(const std::string& path);
  BackupFile(const BackupFile&) = delete;
  BackupFile& operator=(const BackupFile&) = delete;
  ~BackupFile();

  const std::string& path() const { return path_; }
  // What it holds. If that is not known, the id is empty and doubt() says why.
  const Label& label() const { return label_; }
  const std::string& doubt() const { return doubt_; }
  const std::string& last_snapshot() const { return last_snapshot_; }  // Even if in doubt.
  std::uint64_t size() const { return size_; }

  // The draft begins with all zeroes, or with the file's data. That may take long, unless the
  // filesystem has reflinks.
  void begin_draft(std::uint64_t size);
  void copy_into_draft(const std::stop_token& stop);
  void size_draft();  // After that, and before anything is written to it.
  // The draft if there is one, and otherwise the file.
  const Fd& newest() const { return draft_ ? draft_ : present_; }
  void sync_draft();

  // Without a draft, the file holds that snapshot as it is. Returns the name under which the former
  // file is kept, if that was anything but an earlier backup of the same disk.
  std::string commit(const Label& label, bool is_same_disk);
  void remove_label();

 private:
  void open_present();
  void read_label();
  void refuse_if_in_use() const;
  void refuse_if_not_meant_for_us() const;
  std::string set_aside() const;
  std::string action() const;
  std::string draft_path() const { return path_ + ".farblk-new"; }
  std::string label_name() const;

  std::string path_;  // Without links.
  LockFile lock_;
  StateDirectory folder_;
  Fd present_, draft_;
  std::uint64_t size_ = 0, draft_size_ = 0;
  std::string stamp_;
  Label label_;
  std::string doubt_, last_snapshot_;
  bool has_only_our_data_ = false;
};

}  // namespace farblk
