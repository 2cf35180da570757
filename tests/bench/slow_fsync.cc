// Preloaded into the daemon, to give it a state directory on a disk whose sync takes 5 ms. Disks
// are flushed with fdatasync, which stays as it is.
#include <unistd.h>

extern "C" int fsync(int /*file*/) {  // NOLINT(readability-inconsistent-declaration-parameter-name)
  constexpr useconds_t kSyncTime = 5000;
  return usleep(kSyncTime);
}
