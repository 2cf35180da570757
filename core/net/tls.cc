#include "core/net/tls.h"

#include <gnutls/gnutls.h>
#include <gnutls/x509.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/text.h"

namespace farblk {
namespace {

// Always with a key exchange, so that a leaked key opens no old traffic. AES-128 comes first
// because it is the fastest.
constexpr std::string_view kPriorities =
    "NORMAL:-KX-ALL:+ECDHE-ECDSA:+ECDHE-RSA:+ECDHE-PSK:+DHE-PSK:"
    "-CIPHER-ALL:+AES-128-GCM:+AES-256-GCM:+CHACHA20-POLY1305:-VERS-ALL:+VERS-TLS1.3";

void check_tls(int result) {
  if (result < 0) throw Error(EINVAL, "cannot start TLS", gnutls_strerror(result));
}

ConstBytes bytes_of_datum(const gnutls_datum_t& datum) {
  return std::as_bytes(std::span(datum.data, datum.size));
}

gnutls_datum_t datum_of(ConstBytes bytes) {
  return {reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())),
          static_cast<unsigned>(bytes.size())};
}

// `key` is null if there is none.
int hand_over_key(const std::vector<std::byte>* key, gnutls_datum_t* out) {
  if (key == nullptr) return -1;
  out->size = key->size();
  out->data = static_cast<unsigned char*>(gnutls_malloc(out->size));
  if (out->data == nullptr) return -1;
  std::memcpy(out->data, key->data(), out->size);
  return 0;
}

// For a name that a peer has only claimed.
std::string quoted_claim(std::string_view name) {
  constexpr std::size_t kLongest = 100;
  return "'" + printable(name.substr(0, kLongest)) + (name.size() > kLongest ? "...'" : "'");
}

std::string describe_failure(gnutls_session_t session, int code) {
  if (code == GNUTLS_E_FATAL_ALERT_RECEIVED) {
    const char* alert = gnutls_alert_get_name(gnutls_alert_get(session));
    return std::string("the other end refused (") + (alert != nullptr ? alert : "no reason") + ")";
  }
  gnutls_datum_t text{};
  if (code == GNUTLS_E_CERTIFICATE_VERIFICATION_ERROR &&
      gnutls_certificate_verification_status_print(gnutls_session_get_verify_cert_status(session),
                                                   GNUTLS_CRT_X509, &text, 0) == 0) {
    const std::unique_ptr<void, void (*)(void*)> owner(text.data, gnutls_free);
    return std::string(trim(text_of(bytes_of_datum(text))));
  }
  return gnutls_strerror(code);
}

}  // namespace

struct TlsSession::Condition : gnutls_typed_vdata_st {
  Condition(gnutls_vdata_types_t kind, const char* text)
      : gnutls_typed_vdata_st{kind, reinterpret_cast<unsigned char*>(const_cast<char*>(text)), 0} {}
};

TlsSession::TlsSession(std::shared_ptr<const TlsCredentials> credentials, Oldest oldest)
    : credentials_(std::move(credentials)), is_server_(true) {
  begin(GNUTLS_SERVER, oldest);
  if (credentials_->certificates() != nullptr) {
    use_certificates(GNUTLS_KP_TLS_WWW_CLIENT);
    gnutls_certificate_server_set_request(session_.get(), GNUTLS_CERT_REQUIRE);
  }
  gnutls_psk_server_credentials_t keys = nullptr;
  check_tls(gnutls_psk_allocate_server_credentials(&keys));
  server_keys_.reset(keys, gnutls_psk_free_server_credentials);
  gnutls_session_set_ptr(session_.get(), this);
  gnutls_psk_set_server_credentials_function2(
      keys, [](gnutls_session_t session, const gnutls_datum_t* name, gnutls_datum_t* key) {
        auto& self = *static_cast<TlsSession*>(gnutls_session_get_ptr(session));
        self.key_name_ = text_of(bytes_of_datum(*name));
        const PresharedKeys& known = self.credentials_->keys();
        const auto found = known.find(self.key_name_);
        return hand_over_key(found == known.end() ? nullptr : &found->second, key);
      });
  check_tls(gnutls_credentials_set(session_.get(), GNUTLS_CRD_PSK, keys));
}

TlsSession::TlsSession(std::shared_ptr<const TlsCredentials> credentials,
                       const std::string& key_name, std::string host)
    : credentials_(std::move(credentials)),
      host_(std::move(host)),
      key_name_(credentials_->choose_key(key_name)) {
  begin(GNUTLS_CLIENT, Oldest::tls_1_3);
  if (key_name_.empty()) {
    conditions_.emplace_back(GNUTLS_DT_DNS_HOSTNAME, host_.c_str());
    use_certificates(GNUTLS_KP_TLS_WWW_SERVER);
    return;
  }
  gnutls_psk_client_credentials_t key = nullptr;
  check_tls(gnutls_psk_allocate_client_credentials(&key));
  client_key_.reset(key, gnutls_psk_free_client_credentials);
  const gnutls_datum_t secret = datum_of(credentials_->keys().at(key_name_));
  check_tls(gnutls_psk_set_client_credentials(key, key_name_.c_str(), &secret, GNUTLS_PSK_KEY_RAW));
  check_tls(gnutls_credentials_set(session_.get(), GNUTLS_CRD_PSK, key));
}

TlsSession::~TlsSession() = default;

void TlsSession::begin(unsigned role, Oldest oldest) {
  gnutls_session_t session = nullptr;
  // Without tickets, every connection proves its identity against the credentials of the day.
  check_tls(gnutls_init(&session, role | GNUTLS_NONBLOCK | GNUTLS_NO_TICKETS));
  session_.reset(session, gnutls_deinit);
  const std::string priorities =
      std::string(kPriorities) + (oldest == Oldest::tls_1_2 ? ":+VERS-TLS1.2" : "");
  check_tls(gnutls_priority_set_direct(session, priorities.c_str(), nullptr));
  gnutls_handshake_set_timeout(session, 0);  // The owner has its own.
  gnutls_transport_set_ptr(session, this);
  gnutls_transport_set_pull_function(session, [](void* self, void* data, std::size_t size) {
    return static_cast<TlsSession*>(self)->pull({static_cast<std::byte*>(data), size});
  });
  gnutls_transport_set_push_function(session, [](void* self, const void* data, std::size_t size) {
    auto& output = static_cast<TlsSession*>(self)->output_filling_;
    const auto* bytes = static_cast<const std::byte*>(data);
    output.insert(output.end(), bytes, bytes + size);
    return static_cast<ssize_t>(size);
  });
}

void TlsSession::use_certificates(const char* peer_purpose) {
  static_assert(sizeof(Condition) == sizeof(gnutls_typed_vdata_st));
  conditions_.emplace_back(GNUTLS_DT_KEY_PURPOSE_OID, peer_purpose);
  check_tls(
      gnutls_credentials_set(session_.get(), GNUTLS_CRD_CERTIFICATE, credentials_->certificates()));
  gnutls_session_set_verify_cert2(session_.get(), conditions_.data(), conditions_.size(), 0);
}

Bytes TlsSession::input_room() {
  std::byte* start = input_.bytes().data();
  std::memmove(start, start + input_begin_, input_end_ - input_begin_);
  input_end_ -= std::exchange(input_begin_, 0);
  return input_.bytes().subspan(input_end_);
}

ssize_t TlsSession::pull(Bytes target) {
  const std::size_t count = std::min(target.size(), input_end_ - input_begin_);
  if (count == 0) {
    gnutls_transport_set_errno(session_.get(), EAGAIN);
    return -1;
  }
  std::memcpy(target.data(), input_.bytes().data() + input_begin_, count);
  input_begin_ += count;
  return static_cast<ssize_t>(count);
}

// GnuTLS also says "again" after a message of its own, with more input still to be read.
void TlsSession::handshake() {
  int result = 0;
  std::size_t before = 0;
  do {
    before = input_begin_;
    result = gnutls_handshake(session_.get());
  } while (result < 0 && gnutls_error_is_fatal(result) == 0 && input_begin_ != before);
  if (result < 0) {
    if (gnutls_error_is_fatal(result) != 0) fail(result);
    return;
  }
  TlsProof proof = collect_proof();
  if (proof.identity.empty() || (is_server_ && !credentials_->trusts(proof))) {
    fail(GNUTLS_E_CERTIFICATE_ERROR);
    problem_ = "the other end has proved no name";
    return;
  }
  proof_ = std::make_shared<const TlsProof>(std::move(proof));
  state_ = State::established;
}

TlsProof TlsSession::collect_proof() const {
  TlsProof proof;
  if (gnutls_auth_get_type(session_.get()) == GNUTLS_CRD_PSK) {
    gnutls_datum_t name = datum_of(bytes_of(key_name_));
    if (is_server_ && gnutls_psk_server_get_username2(session_.get(), &name) != 0) return {};
    const auto found = credentials_->keys().find(text_of(bytes_of_datum(name)));
    if (found == credentials_->keys().end()) return {};
    return {.identity = "psk:" + found->first, .key = found->second};
  }
  unsigned count = 0;
  const gnutls_datum_t* chain = gnutls_certificate_get_peers(session_.get(), &count);
  if (chain == nullptr || count == 0) return {};
  for (const gnutls_datum_t& certificate : std::span(chain, count)) {
    const ConstBytes der = bytes_of_datum(certificate);
    proof.certificates.emplace_back(der.begin(), der.end());
  }
  // A server's certificate was checked against the host's name, whatever else it says.
  const std::string name = is_server_ ? certificate_name(proof.certificates.front()) : host_;
  if (!name.empty()) proof.identity = "cert:" + name;
  return proof;
}

std::size_t TlsSession::decrypt(Bytes plaintext) {
  if (state_ == State::handshaking) handshake();
  while (state_ == State::established) {
    const std::size_t before = input_begin_;
    const ssize_t result = gnutls_record_recv(session_.get(), plaintext.data(), plaintext.size());
    if (result > 0) return result;
    if (result == 0) {
      state_ = State::peer_finished;
    } else if (gnutls_error_is_fatal(static_cast<int>(result)) != 0 ||
               result == GNUTLS_E_REHANDSHAKE) {
      fail(static_cast<int>(result));
    } else if (input_begin_ == before) {
      break;
    }
  }
  return 0;
}

void TlsSession::encrypt(ConstBytes plaintext) {
  while (!plaintext.empty()) {
    const ConstBytes part =
        plaintext.first(std::min(plaintext.size(), kRecordSize - record_.size()));
    plaintext = plaintext.subspan(part.size());
    if (part.size() == kRecordSize) {
      send_record(part);
    } else {
      record_.insert(record_.end(), part.begin(), part.end());
      if (record_.size() == kRecordSize) flush();
    }
  }
}

void TlsSession::flush() {
  send_record(record_);
  record_.clear();
}

// The peer may have asked for smaller records. "Again" comes after an update of the keys.
void TlsSession::send_record(ConstBytes plaintext) {
  while (!plaintext.empty() && can_write()) {
    const ssize_t result = gnutls_record_send(session_.get(), plaintext.data(), plaintext.size());
    if (result >= 0) {
      plaintext = plaintext.subspan(result);
    } else if (result != GNUTLS_E_AGAIN) {
      fail(static_cast<int>(result));
    }
  }
}

void TlsSession::say_goodbye() {
  if (can_write()) gnutls_bye(session_.get(), GNUTLS_SHUT_WR);
}

ConstBytes TlsSession::output() {
  if (output_sent_ == output_sending_.size()) {
    std::swap(output_sending_, output_filling_);
    output_filling_.clear();
    output_sent_ = 0;
  }
  return ConstBytes(output_sending_).subspan(output_sent_);
}

std::string TlsSession::describe_handshake_failure(int code) const {
  std::string why = describe_failure(session_.get(), code);
  if (!key_name_.empty()) {
    if (!credentials_->keys().contains(key_name_))
      return "the key " + quoted_claim(key_name_) + " is not in the key file";
    return "with the key " + quoted_claim(key_name_) + ": " + why;
  }
  unsigned count = 0;
  const gnutls_datum_t* chain = gnutls_certificate_get_peers(session_.get(), &count);
  if (!is_server_ || chain == nullptr || count == 0) return why;
  return "with the certificate of " + quoted_claim(certificate_name(bytes_of_datum(*chain))) +
         ": " + why;
}

void TlsSession::fail(int code) {
  problem_ = state_ == State::handshaking ? describe_handshake_failure(code)
                                          : describe_failure(session_.get(), code);
  state_ = State::failed;
  if (code != GNUTLS_E_FATAL_ALERT_RECEIVED) gnutls_alert_send_appropriate(session_.get(), code);
}

void TlsSession::trim() {
  if (input_begin_ != input_end_ || !output().empty()) return;
  discard_pages(input_.bytes());
  for (auto* buffer : {&record_, &output_filling_, &output_sending_}) {
    std::vector<std::byte>().swap(*buffer);
  }
}

}  // namespace farblk
