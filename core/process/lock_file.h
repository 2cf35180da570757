#pragma once

#include <string>
#include <string_view>

#include "core/fd.h"

namespace farblk {

// Held by one process at a time, until it ends in any way. Destroying it removes the file.
class LockFile {
 public:
  // Waits a moment for a holder that was just killed, then throws an Error (EADDRINUSE) that names
  // `guarded`, the holder's process id and `fix`.
  LockFile(std::string path, std::string_view guarded, std::string_view fix);
  LockFile(const LockFile&) = delete;
  LockFile& operator=(const LockFile&) = delete;
  ~LockFile();

 private:
  bool try_lock();

  std::string path_;
  Fd file_;
};

}  // namespace farblk
