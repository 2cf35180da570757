// All the daemon's protocols, and which of them a listener's address is for.
#pragma once

#include "daemon/targets/target.h"

namespace farblk {

std::span<const Scheme> listener_schemes();  // The first is the default.
inline Uri parse_listener(std::string_view text) { return Uri::parse(text, listener_schemes()); }
const Scheme& scheme_of(const Uri& listener);

class Targets {
 public:
  explicit Targets(const TargetSetup& setup);

  Target& of(const Uri& listener) const;
  auto begin() const { return targets_.begin(); }
  auto end() const { return targets_.end(); }

 private:
  std::vector<std::unique_ptr<Target>> targets_;
};

}  // namespace farblk
