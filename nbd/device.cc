#include "nbd/device.h"

#include <fcntl.h>
#include <linux/nbd-netlink.h>
#include <linux/nbd.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <future>
#include <thread>

#include "block/disk_users.h"
#include "block/kernel_device.h"
#include "block/sectors.h"
#include "core/system.h"
#include "core/text.h"
#include "nbd/netlink.h"
#include "nbd/wire.h"

namespace farblk::nbd {
namespace {

using namespace std::chrono_literals;

// The driver resends what a restart has caught only when a request's timer ticks. It also logs
// each tick, so a shorter time would flood the kernel's log during an outage.
constexpr auto kResendTime = 3s;
constexpr int kReconnectAttempts = 200;
constexpr auto kReconnectPause = 50ms;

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
  command.put(NBD_ATTR_CLIENT_FLAGS, 0);  // A predecessor may have been killed in mid-unmap.
  command.put_socket(socket.get());
}

// Gives 0 or an errno value. The open may first read the partition table.
std::future<int> open_and_close(const std::string& device) {
  return start_without_our_descriptors(
      [device] { return Fd(open(device.c_str(), O_RDONLY | O_CLOEXEC)) ? 0 : errno; });
}

}  // namespace

void Device::check_support() {
  const DriverCommand probe(NBD_CMD_STATUS);
  require_administrator();
}

std::optional<Device> Device::parse(std::string_view path) {
  const auto index = device_number(path, "/dev/nbd");
  return index ? std::optional(Device(*index)) : std::nullopt;
}

std::optional<Device> Device::find(const std::string& backend) {
  for (const std::string& folder : paths_matching("/sys/block/nbd*")) {
    const auto device = parse("/dev" + folder.substr(folder.rfind('/')));
    if (device && device->attribute("backend") == backend) return device;
  }
  return std::nullopt;
}

std::string Device::attribute(const std::string& relative_path) const {
  return read_attribute("/sys/block/" + name() + "/" + relative_path);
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
    lower_io_timeout(name(), kResendTime);
    const std::uint64_t size = size_in_whole_sectors(settings.geometry);
    if (parse_number(attribute("size")) == size / kSectorUnit) return;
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

int Device::set_client_flags(const Settings& settings, std::uint64_t flags) const {
  DriverCommand command(NBD_CMD_RECONFIGURE);
  command.put_index(index_);
  command.put(NBD_ATTR_BACKEND_IDENTIFIER, settings.backend);
  command.put(NBD_ATTR_CLIENT_FLAGS, flags);
  return command.run();
}

// Only the kernel knows all of a device's users, and only it can disconnect without letting a new
// one slip in. So we tell it to disconnect at the last close, and then open and close the device.
std::string Device::disconnect_if_unused(const Settings& settings) const {
  constexpr int kNotConnected = EINVAL;
  // udev opens a device briefly after each use.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  const auto is_ours = [&] { return attribute("backend") == settings.backend; };
  std::string doubt;
  try {
    while (is_ours() && doubt.empty() && std::chrono::steady_clock::now() < deadline) {
      const int code = set_client_flags(settings, NBD_CFLAG_DISCONNECT_ON_CLOSE);
      if (code == kNotConnected) return "";
      if (code != 0) throw Error(code, "the driver refuses");
      auto closed = open_and_close(path());
      if (closed.wait_for(2s) != std::future_status::ready) {
        doubt = "it does not answer";
      } else if (const int failure = closed.get(); failure != 0) {
        doubt = errno_text(failure);
      } else if (is_ours()) {
        std::this_thread::sleep_for(50ms);
      }
    }
  } catch (const std::exception& error) {
    doubt = error.what();
  }
  if (!is_ours() || set_client_flags(settings, 0) == kNotConnected) return "";
  return explain_busy_disk(name(), doubt);
}

void Device::read_partitions(std::optional<std::chrono::seconds> patience) const {
  auto closed = open_and_close(path());
  if (patience && closed.wait_for(*patience) != std::future_status::ready) return;
  if (const int code = closed.get(); code != 0) {
    throw Error(code, "cannot read the partitions of " + path());
  }
}

}  // namespace farblk::nbd
