#include "transport/rdma/verbs.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>

#include "core/system.h"
#include "core/text.h"

namespace farblk::rdma {
namespace {

constexpr std::string_view kRaiseLockedMemory =
    "raise it with 'ulimit -l unlimited', in /etc/security/limits.conf, or with "
    "LimitMEMLOCK=infinity in the systemd unit";

std::optional<std::uint64_t> locked_memory_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  return limit.rlim_cur;
}

std::uint64_t pinned_bytes() {
  constexpr std::string_view kField = "VmPin:";
  const std::string status = read_file("/proc/self/status").value_or("");
  for (const std::string_view line : split(status, '\n')) {
    if (line.starts_with(kField)) return parse_size(trim(line.substr(kField.size()))).value_or(0);
  }
  return 0;
}

Error registration_error(int code, std::size_t size) {
  const std::string action = fmt::format("cannot register {} for RDMA", format_size(size));
  const auto limit = locked_memory_limit();
  const std::uint64_t need = pinned_bytes() + size;
  if (!limit || need <= *limit) return {code, action};
  return {code, action,
          fmt::format("the locked-memory limit is {} and at least {} is needed",
                      format_size(*limit), format_size(need)),
          kRaiseLockedMemory};
}

}  // namespace

Error no_device(std::string_view action) {
  return {ENODEV, action, "this machine has no usable RDMA device",
          "use tcp://, or load the adapter's driver and rdma_ucm ('rdma link' lists the devices; "
          "'rdma link add rxe0 type rxe netdev eth0' makes one in software)"};
}

Error verbs_error(int code, std::string_view action) {
  const auto limit = locked_memory_limit();
  if (code != ENOMEM || !limit) return {code, action};
  return {code, action,
          fmt::format("{} (the locked-memory limit is {})", errno_text(code), format_size(*limit)),
          kRaiseLockedMemory};
}

Error closed_by_peer() { return {ECONNRESET, kConnectionEnded, "the peer closed it"}; }

Error breach(std::string_view what) { return {EPROTO, "the peer broke the RTRS protocol", what}; }

void make_nonblocking(int fd) { fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK); }

Registration register_memory(ibv_pd* domain, Bytes memory, Access access) {
  // Relaxed ordering is safe, because nothing is read before its completion. The library leaves it
  // out where the kernel or the adapter does not know it.
  const unsigned flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING |
                         (access == Access::remote ? IBV_ACCESS_REMOTE_WRITE : 0);
  Registration registration(
      ibv_reg_mr_iova2(domain, memory.data(), memory.size(), address_of(memory), flags));
  if (!registration) throw registration_error(errno, memory.size());
  return registration;
}

void check_locked_memory(std::size_t size) {
  const auto limit = locked_memory_limit();
  if (!limit || *limit >= size) return;
  // A privileged process is exempt from the limit, and only trying tells.
  const DeviceList devices;
  if (devices.all().empty()) return;
  const OpenDevice device(
      made(ibv_open_device(devices.all().front()), "cannot open an RDMA device"));
  const Owned<ibv_pd, ibv_dealloc_pd> domain(
      made(ibv_alloc_pd(device.get()), "cannot create an RDMA protection domain"));
  const Region trial(size);
  register_memory(domain.get(), trial.bytes(), Access::local);
}

Reservation::Reservation(RegisteredBytes total, std::uint64_t size, std::uint64_t limit)
    : total_(std::move(total)), size_(size) {
  if (total_->fetch_add(size) + size <= limit) return;
  *total_ -= size;
  throw Error(
      ENOMEM, fmt::format("cannot register {} for RDMA", format_size(size)),
      fmt::format("the server's limit of {} of registered memory is reached", format_size(limit)),
      "raise that limit, or lower the queue depth");
}

}  // namespace farblk::rdma
