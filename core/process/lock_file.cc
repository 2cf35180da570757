#include "core/process/lock_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <thread>

#include "core/system.h"
#include "core/text.h"

namespace farblk {

LockFile::LockFile(std::string path, std::string_view guarded, std::string_view fix)
    : path_(std::move(path)) {
  constexpr int kAttempts = 100;
  constexpr int kAttemptsWhileDying = 3000;
  for (int attempt = 1, seen_alive = 0; !try_lock(); ++attempt) {
    const auto holder = parse_number(trim(read_file(path_).value_or("")));
    if (!holder || !is_dying(*holder)) ++seen_alive;
    if (seen_alive == kAttempts || attempt == kAttemptsWhileDying) {
      throw Error(EADDRINUSE, fmt::format("cannot use {}", guarded),
                  holder
                      ? fmt::format("it is in use by process {}, which is already running", *holder)
                      : "it is in use by another process",
                  fix);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  // Only for the message above, so a full disk need not stop us.
  if (ftruncate(file_.get(), 0) == 0) dprintf(file_.get(), "%d\n", getpid());
}

LockFile::~LockFile() { unlink(path_.c_str()); }

bool LockFile::try_lock() {
  file_.reset(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file_) {
    throw Error(errno, "cannot create " + path_, {}, "choose a folder that you may write to");
  }
  struct stat locked{};
  if (fstat(file_.get(), &locked) != 0 || !S_ISREG(locked.st_mode))
    throw Error(EINVAL, "cannot lock " + path_, "it is not a regular file", "remove it");
  if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return false;
    throw Error(errno, "cannot lock " + path_);
  }
  // The last holder may have removed the file between our open and our lock.
  struct stat named{};
  return lstat(path_.c_str(), &named) == 0 && locked.st_ino == named.st_ino;
}

}  // namespace farblk
