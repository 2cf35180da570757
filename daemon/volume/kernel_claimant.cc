#include "daemon/volume/kernel_claimant.h"

#include <algorithm>

#include "core/system.h"
#include "protocol/codec.h"

namespace farblk {

Uuid kernel_owner(const std::string& session_name, const std::string& device_name) {
  Uuid owner{};
  std::ranges::copy(Encoder()(crc32c(bytes_of(session_name + "/" + device_name))).take(),
                    owner.begin() + sizeof(std::uint64_t));
  return renew_kernel_owner(owner, session_name);
}

std::uint64_t kernel_mapping(const Uuid& session, const std::string& device_name) {
  return crc64(bytes_of(std::string(text_of(session)) + device_name)) | 1;
}

Uuid renew_kernel_owner(Uuid stored, const std::string& session_name) {
  std::ranges::copy(Encoder()(crc64(bytes_of(session_name))).take(), stored.begin());
  return stored;
}

}  // namespace farblk
