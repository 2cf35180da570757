#include "daemon/targets/targets.h"

#include <algorithm>

#include "daemon/targets/nbd/nbd_target.h"
#include "daemon/targets/nvme/nvme_target.h"
#include "daemon/targets/rnbd/rnbd_target.h"

namespace farblk {
namespace {

// A new protocol is a folder beside this file, and one more line here.
constexpr std::array kTargetKinds{
    kRnbdTarget,
    kNbdTarget,
    kNvmeTarget,
};

}  // namespace

std::span<const Scheme> listener_schemes() {
  static const auto all = [] {
    std::vector<Scheme> schemes;
    for (const TargetKind& kind : kTargetKinds)
      std::ranges::copy(kind.schemes, std::back_inserter(schemes));
    return schemes;
  }();
  return all;
}

const Scheme& scheme_of(const Uri& listener) {
  return *std::ranges::find(listener_schemes(), listener.scheme, &Scheme::name);
}

Targets::Targets(const TargetSetup& setup) {
  for (const TargetKind& kind : kTargetKinds) targets_.push_back(kind.make(setup));
}

Target& Targets::of(const Uri& listener) const {
  const auto* kind = std::ranges::find_if(kTargetKinds, [&](const TargetKind& one) {
    return std::ranges::count(one.schemes, listener.scheme, &Scheme::name) != 0;
  });
  return *targets_.at(kind - kTargetKinds.begin());
}

}  // namespace farblk
