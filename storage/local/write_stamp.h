// Values that the kernel changes with each write, but not with chmod or a reflink. Both are empty
// if there is none, and may block.
#pragma once

#include <sys/types.h>

#include <string>

namespace farblk {

std::string stamp_of_file(const std::string& path);
std::string stamp_of_device(dev_t device);  // It starts anew when the device is attached.

}  // namespace farblk
