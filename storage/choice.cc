#include "storage/choice.h"

#include <algorithm>
#include <array>

#include "storage/local/local_storage.h"
#include "storage/nbd/upstream_storage.h"
#include "storage/rbd/rbd_storage.h"

namespace farblk {
namespace {

struct StorageKind {
  bool (*serves)(const std::string& address);
  std::shared_ptr<Source> (*find)(const std::string& address);
};

// A new kind of storage is one more line here.
constexpr std::array kKindsWithAddresses{
    StorageKind{is_rbd_address, find_rbd_image},
    StorageKind{is_upstream_address, find_upstream},
};

const StorageKind* kind_for(const std::string& address) {
  const auto* found = std::ranges::find_if(
      kKindsWithAddresses, [&](const StorageKind& kind) { return kind.serves(address); });
  return found == kKindsWithAddresses.end() ? nullptr : found;
}

}  // namespace

bool has_storage_for_address(const std::string& target) { return kind_for(target) != nullptr; }

std::shared_ptr<Source> find_source(const std::string& target) {
  const StorageKind* kind = is_address(target) ? kind_for(target) : nullptr;
  return kind != nullptr ? kind->find(target) : find_local(target);
}

}  // namespace farblk
