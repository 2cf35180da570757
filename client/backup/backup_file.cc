#include "client/backup/backup_file.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>

#include "block/disk_users.h"
#include "core/image_file.h"
#include "core/log.h"
#include "core/process/locations.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::uint64_t kLabelFormat = 1;

std::string resolved_file(const std::string& path) {
  const std::string action = "cannot back up to " + printable(path);
  std::error_code error;
  const auto resolved =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error) throw Error(error.value(), action);
  const auto status = std::filesystem::symlink_status(resolved, error);
  if (exists(status) && !is_regular_file(status))
    throw Error(EINVAL, action, "it is not a regular file", "name a file in a folder");
  if (!is_directory(resolved.parent_path(), error))
    throw Error(ENOENT, action, "its folder is missing");
  return resolved;
}

// It changes with any write, and with any attempt to hide one. Empty if the file is missing.
std::string stamp_of(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return fmt::format("{}:{}:{}.{:09}:{}.{:09}", status.st_ino, status.st_size,
                     status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
                     status.st_ctim.tv_nsec);
}

// Without the last time, which also changes with the file's mode and its links.
std::string_view data_part_of(std::string_view stamp) { return stamp.substr(0, stamp.rfind(':')); }

}  // namespace

BackupFile::BackupFile(const std::string& path)
    : path_(resolved_file(path)),
      lock_(path_ + ".farblk-lock", "the backup " + printable(path_),
            "wait until that backup has ended"),
      folder_(folder_of(path_)) {
  unlink(draft_path().c_str());  // That of a run which was killed.
  open_present();
  present_ ? read_label() : void(doubt_ = "there is no backup yet");
  if (present_ && last_snapshot_.empty()) refuse_if_not_meant_for_us();
}

BackupFile::~BackupFile() {
  if (draft_) unlink(draft_path().c_str());
}

std::string BackupFile::action() const { return "cannot back up to " + printable(path_); }
std::string BackupFile::label_name() const { return file_name_of(path_) + ".farblk"; }

void BackupFile::open_present() {
  present_.reset(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  if (!present_ && errno != ENOENT) throw Error(errno, action());
  if (!present_) return;
  refuse_if_in_use();
  size_ = lseek(present_.get(), 0, SEEK_END);
  stamp_ = stamp_of(present_.path());
}

// After a disaster, the guest may be running from this very file. The lock keeps a daemon from
// beginning with that.
void BackupFile::refuse_if_in_use() const {
  std::string user = describe_user_of_file(path_, present_.get(), Readers::ignore);
  if (user.empty() && flock(present_.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    user = "another program has locked it";
  if (!user.empty())
    throw Error(EBUSY, action(), user, "it may have newer data by now, so back up to another file");
}

// Such as a snapshot's own file, or the image of a read-only export.
void BackupFile::refuse_if_not_meant_for_us() const {
  struct stat status{};
  std::string reason = describe_user_of_file(path_, present_.get());
  if (fstat(present_.get(), &status) == 0 && (status.st_mode & S_IWUSR) == 0)
    reason = "it is write-protected";
  if (!reason.empty())
    throw Error(EEXIST, action(), "it is no backup, and " + reason, "name another file");
}

void BackupFile::read_label() try {
  const auto record = folder_.load(label_name());
  if (record && record->number("backup-format") <= kLabelFormat) {
    last_snapshot_ = record->text("snapshot");
    has_only_our_data_ = data_part_of(record->text("stamp")) == data_part_of(stamp_);
  }
  if (!record) {
    doubt_ = "nothing says which snapshot the file holds";
  } else if (record->number("backup-format") > kLabelFormat) {
    doubt_ = "a later release has labelled the file";
  } else if (record->text("stamp") != stamp_) {
    doubt_ = "the file has been touched since the last backup";
  } else {
    label_ = {record->text("snapshot-id"), record->text("snapshot")};
  }
} catch (const Error& error) {
  log::debug("{}", error.what());
  doubt_ = "the file's label is damaged";
}

void BackupFile::begin_draft(std::uint64_t size) {
  draft_.reset(open(draft_path().c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!draft_) throw Error(errno, "cannot create " + printable(draft_path()));
  draft_size_ = size;
  if (struct stat status{}; present_ && fstat(present_.get(), &status) == 0) {
    // With another owner, the same mode could let others read it.
    if (fchown(draft_.get(), status.st_uid, status.st_gid) == 0)
      fchmod(draft_.get(), status.st_mode & ACCESSPERMS);
  }
}

void BackupFile::copy_into_draft(const std::stop_token& stop) {
  constexpr std::uint64_t kStride = 64 << 20;
  if (clone_file(present_.get(), draft_.get()) == 0) return;
  log::info(
      "{} has no reflinks, so the unchanged data is copied from the last backup; on XFS or btrfs "
      "that takes no time",
      folder_of(path_));
  const std::uint64_t end = std::min(size_, draft_size_);
  for (auto data = next_data(present_.get(), 0);
       data && data->offset < end && !stop.stop_requested();) {
    auto from = static_cast<off_t>(data->offset);
    off_t to = from;
    const std::uint64_t length = std::min({data->length, end - data->offset, kStride});
    const ssize_t count = copy_file_range(present_.get(), &from, draft_.get(), &to, length, 0);
    if (count <= 0) throw Error(count == 0 ? EIO : errno, action());
    sync_file_range(draft_.get(), to - count, count, SYNC_FILE_RANGE_WRITE);
    data = std::cmp_less(count, data->length)
               ? ByteRange{data->offset + count, data->length - count}
               : next_data(present_.get(), data->end());
  }
}

void BackupFile::size_draft() {
  if (ftruncate(draft_.get(), static_cast<off_t>(draft_size_)) != 0) throw Error(errno, action());
}

// A write in the same tick of the clock as our last would not show in its time, so that is set
// back.
void BackupFile::sync_draft() {
  if (!draft_) return;
  std::array<timespec, 2> times{};
  clock_gettime(CLOCK_REALTIME, times.data());
  times[1] = {times[0].tv_sec - 2, times[0].tv_nsec};
  futimens(draft_.get(), times.data());
  if (fsync(draft_.get()) != 0) throw Error(errno, action());
}

// A crash between the two steps leaves a label whose stamp does not fit, and so costs a full copy.
std::string BackupFile::commit(const Label& label, bool is_same_disk) {
  if (present_) refuse_if_in_use();
  if (stamp_of(path_) != stamp_)
    throw Error(EBUSY, action(), "another program has changed it meanwhile", "run this again");
  std::string kept_as;
  if (draft_) {
    if (size_ != 0 && !(has_only_our_data_ && is_same_disk)) kept_as = set_aside();
    if (rename(draft_path().c_str(), path_.c_str()) != 0) throw Error(errno, action());
    present_ = std::move(draft_);
    stamp_ = stamp_of(present_.path());
  }
  StateRecord record;
  record.set("backup-format", kLabelFormat);
  record.set("snapshot-id", label.snapshot_id);
  record.set("snapshot", label.snapshot_name);
  record.set("stamp", stamp_);
  folder_.save(label_name(), record);  // It syncs the folder, and with that the file's name.
  return kept_as;
}

// A mistyped name, or a guest that has run from the copy, must cost no data.
std::string BackupFile::set_aside() const {
  std::string name = path_ + ".farblk-old";
  for (unsigned number = 2; !stamp_of(name).empty(); ++number)
    name = fmt::format("{}.farblk-old{}", path_, number);
  if (rename(path_.c_str(), name.c_str()) != 0) throw Error(errno, action());
  log::warning(
      "{} may have held data that exists nowhere else, so that is kept as {}; delete it "
      "if you do not need it",
      printable(path_), printable(name));
  return name;
}

void BackupFile::remove_label() { folder_.remove(label_name()); }

}  // namespace farblk
