#include "nbd/device.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <glob.h>
#include <linux/capability.h>
#include <linux/nbd-netlink.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <future>
#include <thread>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"
#include "nbd/netlink.h"
#include "nbd/wire.h"

namespace farblk::nbd {
namespace {

using namespace std::chrono_literals;

// The driver resends what a restart has caught only when a request's timer ticks. It also logs
// each tick, so a shorter time would flood the kernel's log during an outage.
constexpr std::string_view kResendMilliseconds = "3000";
constexpr int kReconnectAttempts = 200;
constexpr auto kReconnectPause = 50ms;
constexpr std::string_view kBecomeRoot = "run it as root (it needs CAP_SYS_ADMIN), or use --nbd";

struct SocketPair {
  Fd ours, kernels;
};

SocketPair make_socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw Error(errno, "cannot make a socket for the NBD driver");
  }
  constexpr int kBufferSize = 2 << 20;  // Room for whole requests.
  for (const int end : ends) {
    setsockopt(end, SOL_SOCKET, SO_SNDBUFFORCE, &kBufferSize, sizeof kBufferSize);
  }
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return {Fd(ends[0]), Fd(ends[1])};
}

void put_connection(DriverCommand& command, const Device::Settings& settings, const Fd& socket) {
  command.put(NBD_ATTR_BACKEND_IDENTIFIER, settings.backend);
  command.put(NBD_ATTR_DEAD_CONN_TIMEOUT, settings.patience.count());
  command.put_socket(socket.get());
}

bool is_administrator() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return syscall(SYS_capget, &header, sets.data()) != 0 ||
         (sets[0].effective & CAP_TO_MASK(CAP_SYS_ADMIN)) != 0;
}

std::vector<std::string> paths_matching(const char* pattern) {
  glob_t found{};
  glob(pattern, 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

// A thread that waits for the device cannot be killed. If it shared our descriptors, it would keep
// the device's socket open after a kill, and so lock out the successor that could end its wait.
template <class Work>
auto start_without_our_descriptors(Work work) {
  std::packaged_task<decltype(work())()> task([work = std::move(work)] {
    close_range(STDERR_FILENO + 1, ~0U, CLOSE_RANGE_UNSHARE);
    return work();
  });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

// Reads only the names of open files: looking at the files could wait for the device.
std::string describe_opener(const std::string& device) {
  for (const std::string& process : paths_matching("/proc/[0-9]*")) {
    for (const std::string& link : paths_matching((process + "/fd/*").c_str())) {
      std::array<char, 64> target{};
      if (readlink(link.c_str(), target.data(), target.size() - 1) < 0) continue;
      const std::string_view file = target.data();
      if (file != device && !file.starts_with(device + "p")) continue;
      const std::string command(trim(read_file(process + "/comm").value_or("")));
      // udev looks at each device that appears or changes.
      if (command.find("udev") != std::string::npos) continue;
      return fmt::format("process {} ({}) has {} open", process.substr(process.rfind('/') + 1),
                         printable(command), file);
    }
  }
  return "";
}

// A claim fails the open at once. An open that succeeds may first read the partition table.
bool is_claimed(const std::string& device) {
  auto refused = start_without_our_descriptors([device] {
    return !Fd(open(device.c_str(), O_RDONLY | O_EXCL | O_CLOEXEC)) && errno == EBUSY;
  });
  return refused.wait_for(500ms) == std::future_status::ready && refused.get();
}

}  // namespace

std::uint32_t sector_size(const Geometry& geometry) {
  return std::max<std::uint32_t>(geometry.block_size, 512);
}

std::uint64_t size_in_whole_sectors(const Geometry& geometry) {
  return geometry.size - geometry.size % sector_size(geometry);
}

void Device::check_support() {
  const DriverCommand probe(NBD_CMD_STATUS);
  if (!is_administrator()) throw Error(EPERM, "cannot attach a block device", {}, kBecomeRoot);
}

std::optional<Device> Device::parse(std::string_view path) {
  constexpr std::string_view kPrefix = "/dev/nbd";
  constexpr std::uint64_t kMinorNumbers = 1 << 20;
  if (!path.starts_with(kPrefix)) return std::nullopt;
  const auto index = parse_number(path.substr(kPrefix.size()));
  if (!index || *index >= kMinorNumbers) return std::nullopt;
  return Device(static_cast<unsigned>(*index));
}

std::optional<Device> Device::find(const std::string& backend) {
  for (const std::string& folder : paths_matching("/sys/block/nbd*")) {
    const auto device = parse("/dev" + folder.substr(folder.rfind('/')));
    if (device && device->attribute("backend") == backend) return device;
  }
  return std::nullopt;
}

std::string Device::attribute(const std::string& relative_path) const {
  return std::string(trim(read_file("/sys/block/" + name() + "/" + relative_path).value_or("")));
}

// The driver compares backends only if the device has one, which that of another program may not.
void Device::check_is_ours(const Settings& settings, const std::string& action) const {
  if (attribute("backend") == settings.backend) return;
  throw Error(ENODEV, action, "another program has detached it", "unmap it and map it again");
}

// One socket and no request timeout: any other choice lets the driver's timer end the connection
// during an outage.
Device::Attached Device::connect(std::optional<Device> wanted, const Settings& settings) {
  const std::string action = "cannot attach " + (wanted ? wanted->path() : "a block device");
  SocketPair sockets = make_socket_pair();
  DriverCommand command(NBD_CMD_CONNECT);
  if (wanted) command.put_index(wanted->index_);
  command.put(NBD_ATTR_SIZE_BYTES, size_in_whole_sectors(settings.geometry));
  command.put(NBD_ATTR_BLOCK_SIZE_BYTES, sector_size(settings.geometry));
  command.put(NBD_ATTR_SERVER_FLAGS, transmission_flags(settings.geometry, {}));
  put_connection(command, settings, sockets.kernels);

  const int code = command.run();
  if (code == EPERM) throw Error(code, action, {}, kBecomeRoot);
  if (code == EBUSY) {
    throw Error(code, action, "it is in use",
                "use --device auto, or detach what has it ('farblk unmap' or 'nbd-client -d')");
  }
  const auto index = command.answered_index();
  if (code != 0 || !index)
    throw Error(code == 0 ? EPROTO : code, action, {}, "see the kernel's log");
  return {Device(*index), std::move(sockets.ours)};
}

Fd Device::reconnect(const Settings& settings) const {
  const std::string action = "cannot take over " + path();
  for (int attempt = 0; attempt < kReconnectAttempts; ++attempt) {
    check_is_ours(settings, action);
    SocketPair sockets = make_socket_pair();
    DriverCommand command(NBD_CMD_RECONFIGURE);
    command.put_index(index_);
    put_connection(command, settings, sockets.kernels);
    if (const int code = command.run(); code != 0) {
      throw Error(code, action, {}, "stop using it, unmap it and map it again");
    }
    // While the old socket looks alive, the driver reports success but lets go of the new one.
    sockets.kernels.reset();
    pollfd ours{.fd = sockets.ours.get(), .events = POLLRDHUP};
    if (poll(&ours, 1, 0) == 0) return std::move(sockets.ours);
    std::this_thread::sleep_for(kReconnectPause);
  }
  throw Error(EBUSY, action, "another process still serves it", "stop that process");
}

void Device::adjust(const Settings& settings) const {
  check_is_ours(settings, "cannot resize " + path());
  start_without_our_descriptors([&] {
    if (attribute("queue/io_timeout") != kResendMilliseconds) {
      const Fd file(open(("/sys/block/" + name() + "/queue/io_timeout").c_str(), O_WRONLY));
      if (!file || write(file.get(), kResendMilliseconds.data(), kResendMilliseconds.size()) < 0) {
        log::warning("cannot lower the io_timeout of {}: {}; a restart may stall it for 30 s",
                     path(), errno_text(errno));
      }
    }
    const std::uint64_t size = size_in_whole_sectors(settings.geometry);
    if (parse_number(attribute("size")) == size / 512) return;
    DriverCommand command(NBD_CMD_RECONFIGURE);
    command.put_index(index_);
    command.put(NBD_ATTR_BACKEND_IDENTIFIER, settings.backend);
    command.put(NBD_ATTR_SIZE_BYTES, size);
    if (const int code = command.run(); code != 0) throw Error(code, "cannot resize " + path());
  }).get();
}

void Device::disconnect() const {
  DriverCommand command(NBD_CMD_DISCONNECT);
  command.put_index(index_);
  if (const int code = command.run(); code != 0) throw Error(code, "cannot detach " + path());
}

std::string Device::usage() const {
  if (std::string opener = describe_opener(path()); !opener.empty()) return opener;
  return is_claimed(path()) ? path() + " is mounted, or part of another device" : "";
}

}  // namespace farblk::nbd
