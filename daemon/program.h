#pragma once

#include <string>
#include <vector>

namespace farblk {

// farblkd from its arguments to its exit status.
int run_daemon(const std::vector<std::string>& arguments);

}  // namespace farblk
