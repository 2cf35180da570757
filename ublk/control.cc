#include "ublk/control.h"

#include <fcntl.h>

#include "block/kernel_device.h"
#include "farblk/error.h"

namespace farblk::ublk {

namespace {

constexpr std::string_view kCannotUseUblk = "cannot use ublk";

}  // namespace

Control::Control() {
  require_administrator();
  file_.reset(open("/dev/ublk-control", O_RDWR | O_CLOEXEC));
  if (!file_ && (errno == ENOENT || errno == ENODEV)) {
    throw Error(ENOENT, kCannotUseUblk, "there is no /dev/ublk-control",
                "run 'modprobe ublk_drv'; if this kernel lacks that, use one from 6.5 on that has "
                "it, or --device auto for NBD");
  }
  if (!file_) throw Error(errno, "cannot open /dev/ublk-control", {}, kBecomeRoot);
  const int result = io_uring_queue_init(1, &ring_, IORING_SETUP_SQE128);
  if (result < 0) throw Error(-result, kCannotUseUblk);
}

int Control::run(std::uint32_t code, const ControlCommand& command) {
  prepare_command(io_uring_get_sqe(&ring_), file_.get(), code, command);
  if (const int result = io_uring_submit(&ring_); result < 0) return -result;
  io_uring_cqe* completion = nullptr;
  int result = 0;
  while ((result = io_uring_wait_cqe(&ring_, &completion)) == -EINTR) {
  }
  if (result < 0) return -result;
  result = completion->res;
  io_uring_cqe_seen(&ring_, completion);
  return result < 0 ? -result : 0;
}

std::uint64_t Control::features() {
  std::uint64_t found = 0;
  if (exchange(kGetFeatures, kAnyDevice, found) != 0 || (kNeededFeatures & ~found) != 0) {
    throw Error(ENOSYS, kCannotUseUblk, "this kernel's driver is too old",
                "use Linux 6.5 or later, or --device auto for NBD");
  }
  return found;
}

}  // namespace farblk::ublk
