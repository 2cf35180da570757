// The keys and certificates with which the ends of a TLS connection prove who they are.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "farblk/types.h"

struct gnutls_certificate_credentials_st;

namespace farblk {

using PresharedKeys = std::map<std::string, std::vector<std::byte>, std::less<>>;

// Lines of NAME:HEX, as psktool writes them, or of NvmeKey. Its errors never quote the text.
PresharedKeys parse_preshared_keys(std::string_view text, const std::string& path);

// How a peer proved its identity, kept so that it can be judged again by newer credentials.
struct TlsProof {
  std::string identity;  // "psk:NAME" or "cert:NAME".
  std::vector<std::byte> key;
  std::vector<std::vector<std::byte>> certificates;  // DER, the peer's own first.

  bool operator==(const TlsProof&) const = default;
};

// Does not change once loaded, so threads may share it.
class TlsCredentials {
 public:
  enum class Role : std::uint8_t { server, client };

  // Throws if there is nothing to load, or a file is unusable.
  TlsCredentials(const TlsOptions& options, Role role);

  void warn_if_exposed() const;  // About key files that everyone can read.
  // Whether a client that gave this proof would be let in now.
  bool trusts(const TlsProof& proof) const;
  // The name of the key that a client uses; empty for its certificate. Throws if it is unclear.
  std::string choose_key(const std::string& wanted) const;

  const PresharedKeys& keys() const { return keys_; }
  gnutls_certificate_credentials_st* certificates() const { return certificates_.get(); }

 private:
  void load_certificates(const std::string& folder, Role role);

  PresharedKeys keys_;
  std::shared_ptr<gnutls_certificate_credentials_st> certificates_;
  std::vector<std::string> secret_files_;
};

inline bool has_tls_files(const TlsOptions& options) {
  return !options.psk_file.empty() || !options.certificate_dir.empty();
}

// Those that the options have loaded already, or else those in the files. It then warns if they
// are exposed.
std::shared_ptr<const TlsCredentials> load_credentials(const TlsOptions& options,
                                                       TlsCredentials::Role role);
inline std::shared_ptr<const TlsCredentials> load_server_credentials(const TlsOptions& options) {
  return load_credentials(options, TlsCredentials::Role::server);
}

// The common name, or else the first DNS name; empty if it has neither.
std::string certificate_name(ConstBytes der);

}  // namespace farblk
