// The NQN (NVMe qualified name) under which an export is offered. Hosts store it, so it must be the
// same in every build.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace farblk::nvme {

// A host that returns asks for just this, so a name must never come to mean another disk.
struct SubsystemName {
  std::string export_name;  // Empty after parsing, if the NQN has no room for all of it.
  std::uint64_t identity = 0, rollbacks = 0;

  static std::optional<SubsystemName> parse(std::string_view nqn);
  std::string nqn() const;
};

}  // namespace farblk::nvme
