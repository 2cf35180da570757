// Preloaded into the daemon, to give it a state directory on a disk whose sync takes 5 ms. The
// syncs of disks stay as they are: those use fdatasync, or a file that is open for reading only.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int fsync(int file) {  // NOLINT(readability-inconsistent-declaration-parameter-name)
  constexpr useconds_t kSyncTime = 5000;
  struct stat status{};
  const bool is_disk = fstat(file, &status) == 0 && S_ISREG(status.st_mode) &&
                       (fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY;
  return is_disk ? static_cast<int>(syscall(SYS_fsync, file)) : usleep(kSyncTime);
}
