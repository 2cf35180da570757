// A kernel client has no owner id and no evidence, so its claim is tied to what it does send. The
// results are stored, and must be the same in every build.
#pragma once

#include <string>

#include "farblk/types.h"

namespace farblk {

// The same whenever a device is mapped under the same names.
Uuid kernel_owner(const std::string& session_name, const std::string& device_name);
// The same while one mapping reconnects, and new once its session has been made anew. Never 0.
std::uint64_t kernel_mapping(const Uuid& session, const std::string& device_name);
// A stored owner as kernel_owner() gives it. The oldest records begin it with a hash that depends
// on the C++ library, but end it with the same checksum of both names.
Uuid renew_kernel_owner(Uuid stored, const std::string& session_name);

}  // namespace farblk
