#include "transport/rdma/background.h"

#include <array>

#include "farblk/error.h"

namespace farblk::rdma {

const std::shared_ptr<Helpers>& helpers_for(Chore chore) {
  static constexpr std::size_t kMostThreads = 64;
  const auto share = [] { return std::make_shared<Helpers>(kMostThreads); };
  // Never destroyed, so that paths may end while the process exits.
  static const auto* const shares = new std::array{share(), share(), share(), share()};
  return (*shares)[static_cast<std::size_t>(chore)];
}

void in_background(Chore chore, const std::function<void()>& work) {
  try {
    helpers_for(chore)->submit(work);
  } catch (const Error&) {
    work();
  }
}

}  // namespace farblk::rdma
