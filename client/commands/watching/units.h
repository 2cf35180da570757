#pragma once

#include <string>
#include <vector>

namespace farblk::cli {

struct UnitTrouble {
  std::string unit, problem;
};

// The shipped systemd units that have failed or keep restarting. Such a program is seldom there to
// be asked. None unless we are looking for the machine's own programs.
std::vector<UnitTrouble> troubled_units();

}  // namespace farblk::cli
