// One end of a TLS connection, from memory to memory. Stream moves the ciphertext.
#pragma once

#include "core/memory.h"
#include "core/net/tls_credentials.h"

struct gnutls_session_int;
struct gnutls_psk_server_credentials_st;
struct gnutls_psk_client_credentials_st;

namespace farblk {

class TlsSession {
 public:
  static constexpr std::size_t kInputCapacity = 128 << 10;

  enum class State : std::uint8_t {
    handshaking,
    established,
    peer_finished,  // It sends no more, but may still be written to.
    failed,
  };

  enum class Oldest : std::uint8_t { tls_1_3, tls_1_2 };

  // Both throw. A server lets in only a client that proves an identity.
  explicit TlsSession(std::shared_ptr<const TlsCredentials> credentials,
                      Oldest oldest = Oldest::tls_1_3);
  // A client. `key_name` may be empty; a server's certificate must be for `host`.
  TlsSession(std::shared_ptr<const TlsCredentials> credentials, const std::string& key_name,
             std::string host);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  State state() const { return state_; }
  bool can_write() const { return state_ == State::established || state_ == State::peer_finished; }
  const std::string& problem() const { return problem_; }                  // Once it has failed.
  const std::shared_ptr<const TlsProof>& proof() const { return proof_; }  // After the handshake.

  // Where ciphertext goes next; empty if there is no room. Valid until the next call of it.
  Bytes input_room();
  void add_input(std::size_t count) { input_end_ += count; }
  // Also drives the handshake. Returns 0 if it needs more input, or the state is final.
  std::size_t decrypt(Bytes plaintext);

  // Small pieces share a record, which flush() ends.
  void encrypt(ConstBytes plaintext);
  void flush();
  void say_goodbye();
  // The ciphertext to send next. It stays in place until it is consumed.
  ConstBytes output();
  void consume_output(std::size_t count) { output_sent_ += count; }

  void trim();  // Frees the memory of an idle session. Nothing may be on loan.

 private:
  static constexpr std::size_t kRecordSize = 16 << 10;

  void begin(unsigned role, Oldest oldest);
  void use_certificates(const char* peer_purpose);
  void handshake();
  TlsProof collect_proof() const;
  void send_record(ConstBytes plaintext);
  std::string describe_handshake_failure(int code) const;
  void fail(int code);
  ssize_t pull(Bytes target);

  std::shared_ptr<const TlsCredentials> credentials_;
  std::shared_ptr<gnutls_psk_server_credentials_st> server_keys_;
  std::shared_ptr<gnutls_psk_client_credentials_st> client_key_;
  std::string host_;      // A client's.
  std::string key_name_;  // On a server, the one that the client has asked for.
  struct Condition;
  std::vector<Condition> conditions_;  // For the peer's certificate. GnuTLS keeps pointing here.
  std::shared_ptr<gnutls_session_int> session_;
  bool is_server_ = false;
  State state_ = State::handshaking;
  std::string problem_;
  std::shared_ptr<const TlsProof> proof_;

  Region input_{kInputCapacity};
  std::size_t input_begin_ = 0, input_end_ = 0;
  std::vector<std::byte> record_;  // Plaintext that waits for more.
  std::vector<std::byte> output_filling_, output_sending_;
  std::size_t output_sent_ = 0;
};

}  // namespace farblk
