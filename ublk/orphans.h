// A device whose process has died keeps its I/O waiting for ever. This ends that without a process.
#pragma once

#include <optional>

#include "ublk/device.h"

namespace farblk::ublk {

// By its path or its mapping's name. Nothing if there is none, or we may not look. Throws if
// several have that name.
std::optional<Device> find_device_named(const std::string& name);
void remove_orphan(const Device& device);  // Throws if a process still serves it.

}  // namespace farblk::ublk
