// Brings a BackupFile up to a snapshot on a server.
#pragma once

#include "block/disk_copy.h"
#include "client/backup/backup_file.h"
#include "client/backup/file_disk.h"
#include "client/remote/remote_volume.h"
#include "core/loop/system_loop.h"

namespace farblk {

// Its calls run the loop, and throw. A failure leaves the file as it was.
class Backup {
 public:
  struct Request {
    std::string snapshot;  // EXPORT@NAME.
    ClientOptions session;
    bool verifies = false;
    std::function<void(std::string_view activity, std::uint64_t done_bytes,
                       std::uint64_t left_bytes)>
        progress;
  };
  struct Outcome {
    bool has_changed = false;
    std::string why_in_full;  // Empty if only the changes were read.
    std::string kept_as;      // See BackupFile::commit().
    std::uint64_t size = 0, read_bytes = 0;
  };

  // It gives up soon after `interrupted` has turned true.
  Backup(SystemLoop& loop, BackupFile& file, Request request, const bool& interrupted);
  Outcome run();

 private:
  using Plan = std::vector<DiskCopy::Part>;

  std::string action() const;
  std::string why_in_full(bool has_common_data) const;
  std::vector<Extent> fetch_extents();
  void prepare_draft(bool keeps_data);
  std::uint64_t transfer(const Plan& plan, FileDisk::Mode mode);
  void verify(const std::vector<Extent>& extents);
  void aside(std::string_view activity, const std::function<void(const std::stop_token&)>& work);
  void await(const std::function<bool()>& is_done, const std::function<void()>& on_tick,
             const std::function<void()>& cancel);
  [[noreturn]] void fail_to_read(int error) const;

  SystemLoop& loop_;
  BackupFile& file_;
  Request request_;
  const bool& interrupted_;
  RemoteVolume volume_;
  std::shared_ptr<Disk> disk_;
  std::uint64_t size_ = 0;
};

}  // namespace farblk
