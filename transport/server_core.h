// Decides which session, on which worker, each new connection belongs to. Runs on the server's
// loop.
#pragma once

#include <map>

#include "core/loop/lifeline.h"
#include "core/net/tls_credentials.h"
#include "transport/server_session.h"

namespace farblk {

class ServerCore {
 public:
  ServerCore(EventLoop& loop, ServerOptions options);

  void register_service(const std::string& name, Service& service);
  void unregister_service(const std::string& name, std::function<void()> done);
  std::unique_ptr<LinkListener> listen(const std::string& uri, ListenOptions options);
  void reload_tls(const TlsOptions& tls);
  void abort();

 private:
  struct Registration {
    Service* service = nullptr;
    std::size_t sessions = 0;
    std::function<void()> unregistered;  // Set once it takes no more sessions.
  };
  struct Entry {
    std::shared_ptr<ServerSession> session;
    std::string service;
    Uuid owner{};
    std::size_t worker = 0;
    std::vector<Uuid> replaced;    // Sessions that may not take the name back.
    std::vector<TlsProof> proofs;  // The distinct ones that its paths gave.
  };

  std::optional<Refusal> precheck(const Hello& hello, const std::string& address) const;
  std::optional<Refusal> objection_to_new(const Arrival& arrival) const;
  void admit(const Arrival& arrival);
  std::size_t choose_worker(const Hello& hello) const;
  Entry& create_session(const Arrival& arrival);
  void on_session_ended(const Uuid& id);
  void finish_unregistering(const std::string& name);

  EventLoop& loop_;
  std::shared_ptr<ServerOptions> options_;
  std::shared_ptr<std::atomic<std::uint64_t>> registered_bytes_;
  TlsOptions tls_;  // Apart from the options, which workers read.
  std::shared_ptr<const TlsCredentials> credentials_;  // Null if there are none.
  std::map<std::string, Registration> services_;
  std::map<Uuid, Entry> sessions_;
  std::map<std::string, Uuid> names_;
  std::map<std::string, std::size_t> sessions_per_address_;
  std::vector<std::size_t> sessions_per_worker_;
  Lifeline lifeline_;
};

}  // namespace farblk
