#include "ublk/orphans.h"

#include <fmt/format.h>

#include <thread>

#include "core/text.h"
#include "farblk/error.h"

namespace farblk::ublk {

std::optional<Device> find_device_named(const std::string& name) {
  std::vector<Device> devices;
  try {
    devices = Device::all();
  } catch (const Error&) {
    return std::nullopt;  // Without the driver or the privilege, there is nothing that we could
                          // remove.
  }
  std::erase_if(devices, [&](const Device& one) {
    return name.empty() || (one.path() != name && one.mapping_name() != name);
  });
  if (devices.size() > 1) {
    throw Error(ENOTUNIQ, "several devices have the name " + printable(name),
                devices[0].path() + " and " + devices[1].path(), "name the device");
  }
  return devices.empty() ? std::nullopt : std::optional(devices.front());
}

void remove_orphan(const Device& device) {
  // The driver may take a moment to notice a death.
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(3);
  for (auto info = device.info(); info && info->state == State::live; info = device.info()) {
    if (std::chrono::steady_clock::now() >= end) {
      throw Error(
          EBUSY, "cannot unmap " + device.path(),
          fmt::format("process {} serves it", info->process),
          "name its socket with --control, or if it hangs, end it with 'kill -9' and try again");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  device.remove();
}

}  // namespace farblk::ublk
