#include "core/net/nvme_key.h"

#include <gnutls/gnutls.h>
#include <isa-l/crc.h>

#include <memory>

#include "core/net/layout.h"
#include "core/text.h"
#include "farblk/error.h"

namespace farblk {
namespace {

constexpr std::string_view kSecretMark = "NVMeTLSkey-1:";

std::vector<std::byte> from_base64(std::string text) {
  const gnutls_datum_t encoded{reinterpret_cast<unsigned char*>(text.data()),
                               static_cast<unsigned>(text.size())};
  gnutls_datum_t decoded{};
  if (gnutls_base64_decode2(&encoded, &decoded) != 0) return {};
  const std::unique_ptr<void, void (*)(void*)> owner(decoded.data, gnutls_free);
  const ConstBytes bytes = std::as_bytes(std::span(decoded.data, decoded.size));
  return {bytes.begin(), bytes.end()};
}

}  // namespace

// Such as "NVMe1R01 HOST SUBSYSTEM DIGEST": a version, a kind and a hash. Version 0 has no digest.
std::optional<NvmeKeyHolder> NvmeKeyHolder::of(std::string_view key_name) {
  if (key_name.starts_with("psk:")) key_name.remove_prefix(4);
  const auto words = split(key_name, ' ');
  if (!key_name.starts_with("NVMe") || words.size() < 3 || words.size() > 4) return std::nullopt;
  return NvmeKeyHolder{std::string(words[1]), std::string(words[2])};
}

bool NvmeKey::is_in(std::string_view line) {
  return line.find(kSecretMark) != std::string_view::npos;
}

NvmeKey NvmeKey::parse(std::string_view line, const std::string& place) {
  constexpr std::size_t kSecretSize = 32;
  const auto reject = [&](std::string_view why,
                          std::string_view advice =
                              "copy the line whole from 'nvme tls-key --export' on the host") {
    return Error(EINVAL, place, why, advice);
  };
  const std::size_t mark = line.find(kSecretMark);
  NvmeKey key{.name = std::string(trim(line.substr(0, mark)))};
  if (!NvmeKeyHolder::of(key.name) || printable(key.name) != key.name)
    throw reject("the key does not say which host and subsystem it is for");
  if (!split(key.name, ' ').front().ends_with("01"))
    throw reject("the key is not for SHA-256", "make it with 'nvme gen-tls-key --hmac=1'");
  const auto parts = split(line.substr(mark + kSecretMark.size()), ':');
  key.secret = parts.size() < 2 ? std::vector<std::byte>() : from_base64(std::string(parts[1]));
  if (key.secret.size() != kSecretSize + sizeof(std::uint32_t) ||
      crc32_gzip_refl(0, reinterpret_cast<const unsigned char*>(key.secret.data()), kSecretSize) !=
          from_wire<std::uint32_t>(std::span(key.secret).subspan(kSecretSize))) {
    throw reject("the key is damaged");
  }
  key.secret.resize(kSecretSize);
  return key;
}

}  // namespace farblk
