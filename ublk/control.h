#pragma once

#include "core/fd.h"
#include "ublk/abi.h"

namespace farblk::ublk {

// Commands to /dev/ublk-control. They block, some of them until the device's requests have ended,
// so the thread that serves a device must not use this.
class Control {
 public:
  Control();  // Throws with the fix if the driver or the privilege is missing.
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control() { io_uring_queue_exit(&ring_); }

  // Both return 0 or an errno value.
  int run(std::uint32_t code, const ControlCommand& command);
  template <class Layout>
  int exchange(std::uint32_t code, std::uint32_t device, Layout& buffer) {
    return run(code, {.device = device,
                      .length = sizeof buffer,
                      .address = reinterpret_cast<std::uintptr_t>(&buffer)});
  }

  std::uint64_t features();  // Throws if one that we need is missing.

 private:
  Fd file_;
  io_uring ring_{};
};

inline constexpr std::uint64_t kNeededFeatures =
    kRecovers | kReissues | kEncodedCommands | kUserCopy;

}  // namespace farblk::ublk
