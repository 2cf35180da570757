// An export as those get it who may only read.
#pragma once

#include "core/net/access_rule.h"
#include "daemon/exports/export.h"

namespace farblk {

// Null without a right. A twin shares its original's volume, limits and counters, and keeps the
// original in use.
inline std::shared_ptr<const Export> limited_to(Right right, std::shared_ptr<const Export> offer) {
  if (right == Right::none) return nullptr;
  if (!offer || offer->read_only || right == Right::write) return offer;
  const auto both =
      std::make_shared<std::pair<std::shared_ptr<const Export>, Export>>(offer, *offer);
  both->second.read_only = true;
  return {both, &both->second};
}

inline bool is_same_or_twin(const Export& one, const Export& other) {
  return one.meter == other.meter;
}

}  // namespace farblk
