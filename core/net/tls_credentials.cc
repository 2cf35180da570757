#include "core/net/tls_credentials.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <gnutls/gnutls.h>
#include <gnutls/x509.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "core/log.h"
#include "core/net/nvme_key.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::size_t kShortestKey = 16;
constexpr std::string_view kMakeKey = "make a key with 'psktool -u NAME -p FILE'";

using Certificate = std::unique_ptr<gnutls_x509_crt_int, decltype(&gnutls_x509_crt_deinit)>;

// Null if it is malformed.
Certificate import_certificate(ConstBytes der) {
  gnutls_x509_crt_t raw = nullptr;
  Certificate certificate(gnutls_x509_crt_init(&raw) == 0 ? raw : nullptr, gnutls_x509_crt_deinit);
  const gnutls_datum_t datum{reinterpret_cast<unsigned char*>(const_cast<std::byte*>(der.data())),
                             static_cast<unsigned>(der.size())};
  if (raw != nullptr && gnutls_x509_crt_import(raw, &datum, GNUTLS_X509_FMT_DER) != 0) {
    certificate.reset();
  }
  return certificate;
}

bool is_valid_client_chain(gnutls_certificate_credentials_t credentials,
                           const std::vector<std::vector<std::byte>>& chain) {
  std::vector<Certificate> owned;
  std::vector<gnutls_x509_crt_t> list;
  for (const auto& der : chain) {
    list.push_back(owned.emplace_back(import_certificate(der)).get());
    if (list.back() == nullptr) return false;
  }
  gnutls_x509_trust_list_t authorities = nullptr;
  gnutls_certificate_get_trust_list(credentials, &authorities);
  std::string purpose = GNUTLS_KP_TLS_WWW_CLIENT;
  gnutls_typed_vdata_st condition{GNUTLS_DT_KEY_PURPOSE_OID,
                                  reinterpret_cast<unsigned char*>(purpose.data()), 0};
  unsigned faults = 0;
  return gnutls_x509_trust_list_verify_crt2(authorities, list.data(), list.size(), &condition, 1, 0,
                                            &faults, nullptr) == 0 &&
         faults == 0;
}

std::string date_of(std::time_t time) {
  std::tm parts{};
  gmtime_r(&time, &parts);
  return fmt::format("{:%Y-%m-%d %H:%M} UTC", parts);
}

struct Validity {
  std::time_t from = 0, until = 0;
};

// Of each certificate in a file that has been loaded before.
std::vector<Validity> validity_in(const std::string& path) {
  std::string text = read_file(path).value_or("");
  const gnutls_datum_t datum{reinterpret_cast<unsigned char*>(text.data()),
                             static_cast<unsigned>(text.size())};
  gnutls_x509_crt_t* list = nullptr;
  unsigned count = 0;
  std::vector<Validity> periods;
  if (gnutls_x509_crt_list_import2(&list, &count, &datum, GNUTLS_X509_FMT_PEM, 0) < 0) return {};
  for (auto* raw : std::span(list, count)) {
    const Certificate owned(raw, gnutls_x509_crt_deinit);
    periods.push_back(
        {gnutls_x509_crt_get_activation_time(raw), gnutls_x509_crt_get_expiration_time(raw)});
  }
  gnutls_free(static_cast<void*>(list));
  return periods;
}

void check_dates(const std::string& path, const Validity& period) {
  constexpr std::time_t kNotice = std::time_t{14} * 24 * 60 * 60;
  const std::time_t now = std::time(nullptr);
  const std::string action = "cannot use " + printable(path);
  if (now > period.until) {
    throw Error(EKEYEXPIRED, action,
                "it expired on " + date_of(period.until) + ", so no client could connect",
                "renew it");
  }
  if (now < period.from) {
    throw Error(EKEYREJECTED, action, "it is not valid before " + date_of(period.from),
                "check this machine's clock");
  }
  if (period.until - now < kNotice)
    log::warning("{} expires on {}; renew it and reload", path, date_of(period.until));
}

// GnuTLS loads such files without a word, and only the clients see what is wrong.
void check_server_dates(const std::string& authority, const std::string& own) {
  if (const auto chain = validity_in(own); !chain.empty()) check_dates(own, chain.front());
  // During a change of authority, the file may still hold the old one.
  if (const auto all = validity_in(authority); !all.empty()) {
    const std::time_t now = std::time(nullptr);
    check_dates(authority, std::ranges::max(all, {}, [now](const Validity& one) {
                  return std::pair(one.from <= now, one.until);
                }));
  }
}

std::string readable_file(const std::string& folder, const std::string& name) {
  std::string path = folder + "/" + name;
  check_readable(path);
  return path;
}

void check_loaded(int result, const std::string& path) {
  if (result < 0) throw Error(EINVAL, "cannot use " + printable(path), gnutls_strerror(result));
}

}  // namespace

PresharedKeys parse_preshared_keys(std::string_view text, const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  PresharedKeys keys;
  std::size_t number = 0;
  for (const std::string_view untrimmed : split(text, '\n')) {
    ++number;
    const std::string_view line = trim(untrimmed);
    if (line.empty() || line.starts_with('#')) continue;
    const auto reject = [&](std::string_view why) {
      return Error(EINVAL, fmt::format("{}:{}", printable(path), number), why, kMakeKey);
    };
    if (NvmeKey::is_in(line)) {
      NvmeKey key = NvmeKey::parse(line, fmt::format("{}:{}", printable(path), number));
      if (!keys.emplace(key.name, std::move(key.secret)).second)
        throw reject("the name has a key already");
      continue;
    }
    const std::size_t colon = line.find(':');
    if (colon == 0 || colon == std::string_view::npos) throw reject("expected NAME:HEX");
    const std::string name(trim(line.substr(0, colon)));
    if (printable(name) != name) throw reject("the name has a character that cannot be printed");
    auto key = from_hex(trim(line.substr(colon + 1)));
    if (!key) throw reject("the key is not hexadecimal");
    if (key->size() < kShortestKey) throw reject("the key is shorter than 16 bytes");
    if (!keys.emplace(name, std::move(*key)).second) throw reject("the name has a key already");
  }
  return keys;
}

TlsCredentials::TlsCredentials(const TlsOptions& options, Role role) {
  if (!has_tls_files(options)) {
    throw Error(ENOKEY, "cannot use TLS", "there are no keys",
                "give --psk-file FILE or --tls-certificates DIR");
  }
  if (!options.psk_file.empty()) {
    keys_ = parse_preshared_keys(read_named_file(options.psk_file), options.psk_file);
    secret_files_.push_back(options.psk_file);
  }
  if (!options.certificate_dir.empty()) load_certificates(options.certificate_dir, role);
}

void TlsCredentials::load_certificates(const std::string& folder, Role role) {
  const std::string side = role == Role::server ? "server" : "client";
  const std::string authority = readable_file(folder, "ca-cert.pem");
  const std::string own = readable_file(folder, side + "-cert.pem");
  const std::string key = readable_file(folder, side + "-key.pem");
  secret_files_.push_back(key);

  gnutls_certificate_credentials_t raw = nullptr;
  check_loaded(gnutls_certificate_allocate_credentials(&raw), folder);
  certificates_.reset(raw, gnutls_certificate_free_credentials);
  constexpr auto kPem = GNUTLS_X509_FMT_PEM;
  const int count = gnutls_certificate_set_x509_trust_file(raw, authority.c_str(), kPem);
  check_loaded(count == 0 ? GNUTLS_E_NO_CERTIFICATE_FOUND : count, authority);
  check_loaded(gnutls_certificate_set_x509_key_file(raw, own.c_str(), key.c_str(), kPem),
               own + " with " + key);
  if (role == Role::server) check_server_dates(authority, own);

  if (access((folder + "/ca-crl.pem").c_str(), F_OK) != 0) return;
  const std::string revoked = readable_file(folder, "ca-crl.pem");
  const int lists = gnutls_certificate_set_x509_crl_file(raw, revoked.c_str(), kPem);
  check_loaded(lists == 0 ? GNUTLS_E_CRL_VERIFICATION_ERROR : lists, revoked);
}

void TlsCredentials::warn_if_exposed() const {
  for (const std::string& path : secret_files_) {
    struct stat status{};
    if (stat(path.c_str(), &status) == 0 && (status.st_mode & S_IROTH) != 0) {
      log::warning("others can read the key file {}; run 'chmod o-rwx' on it", path);
    }
  }
}

bool TlsCredentials::trusts(const TlsProof& proof) const {
  if (!proof.certificates.empty()) {
    return certificates_ && is_valid_client_chain(certificates_.get(), proof.certificates);
  }
  const auto found = keys_.find(proof.identity.substr(proof.identity.find(':') + 1));
  return found != keys_.end() && found->second == proof.key;
}

std::string TlsCredentials::choose_key(const std::string& wanted) const {
  if (keys_.contains(wanted)) return wanted;
  if (!wanted.empty()) {
    throw Error(ENOKEY, fmt::format("cannot use the key '{}'", printable(wanted)),
                "it is not in the key file", "check the name and --psk-file");
  }
  if (certificates_) return "";
  if (keys_.size() == 1) return keys_.begin()->first;
  throw Error(ENOKEY, "cannot choose a key", fmt::format("the key file has {}", keys_.size()),
              keys_.empty() ? kMakeKey : "name one, as in tls://NAME@HOST");
}

std::shared_ptr<const TlsCredentials> load_credentials(const TlsOptions& options,
                                                       TlsCredentials::Role role) {
  if (options.loaded) return options.loaded;
  auto credentials = std::make_shared<const TlsCredentials>(options, role);
  credentials->warn_if_exposed();
  return credentials;
}

std::string certificate_name(ConstBytes der) {
  const Certificate certificate = import_certificate(der);
  if (!certificate) return "";
  std::array<char, kMaxNameSize + 1> name{};
  std::size_t size = name.size();
  if (gnutls_x509_crt_get_dn_by_oid(certificate.get(), GNUTLS_OID_X520_COMMON_NAME, 0, 0,
                                    name.data(), &size) == 0) {
    return {name.data(), size};
  }
  for (unsigned index = 0;; ++index) {
    size = name.size();
    const int type =
        gnutls_x509_crt_get_subject_alt_name(certificate.get(), index, name.data(), &size, nullptr);
    if (type == GNUTLS_SAN_DNSNAME) return {name.data(), size};
    if (type < 0) return "";
  }
}

}  // namespace farblk
