#include "core/loop/ring.h"

#include "core/check.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

// Small, because kernels before 5.12 and some later ones count rings as locked memory. A full
// submission queue is submitted early, and the kernel keeps completions that overflow.
constexpr unsigned kSubmissionEntries = 256;
constexpr unsigned kCompletionEntries = 2048;

Error ring_error(int code) {
  constexpr std::string_view kAction = "cannot start io_uring";
  const auto setting = read_file("/proc/sys/kernel/io_uring_disabled");
  if (code == EPERM && setting && trim(*setting) != "0") {
    return {code, kAction, "the kernel.io_uring_disabled setting forbids it",
            "run 'sysctl kernel.io_uring_disabled=0'"};
  }
  if (code == EPERM || code == EACCES || code == ENOSYS) {
    return {code, kAction,
            errno_text(code) +
                " (a seccomp filter or security module blocks it, or the kernel "
                "was built without it)",
            "allow the io_uring_setup, io_uring_enter and io_uring_register system calls in the "
            "container or unit, on Linux 5.15 or later"};
  }
  return {code, kAction, {}, code == ENOMEM ? "raise the locked-memory limit (ulimit -l)" : ""};
}

}  // namespace

Ring::Ring(std::initializer_list<unsigned> setups) {
  int result = 0;
  for (const unsigned flags : setups) {
    io_uring_params parameters{};
    parameters.flags = flags | IORING_SETUP_CQSIZE;
    parameters.cq_entries = kCompletionEntries;
    result = io_uring_queue_init_params(kSubmissionEntries, &ring_, &parameters);
    if (result != -EINVAL) break;
  }
  if (result < 0) throw ring_error(-result);
  if ((ring_.features & IORING_FEAT_NATIVE_WORKERS) == 0) {
    io_uring_queue_exit(&ring_);
    throw Error(ENOSYS, "cannot start io_uring", "this kernel's is too old",
                "use Linux 5.15 or later");
  }
}

void Ring::enter() {
  const int result = io_uring_submit_and_get_events(&ring_);
  // Each of these errors means "reap, then come back".
  FARBLK_CHECK(result >= 0 || result == -EINTR || result == -EBUSY || result == -EAGAIN);
}

}  // namespace farblk
