// The pre-shared keys of NVMe/TCP, as `nvme tls-key --export` prints them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "farblk/types.h"

namespace farblk {

// Each key is for one host and one subsystem, and its name says which.
struct NvmeKeyHolder {
  std::string host_nqn, subsystem_nqn;

  // Nothing if it is another kind of key. The name may begin with "psk:".
  static std::optional<NvmeKeyHolder> of(std::string_view key_name);
};

struct NvmeKey {
  std::string name;
  std::vector<std::byte> secret;

  static bool is_in(std::string_view line);
  // Throws an error that begins with `place`, and never quotes the line.
  static NvmeKey parse(std::string_view line, const std::string& place);
};

}  // namespace farblk
