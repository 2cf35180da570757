#pragma once

#include "block/frontend.h"
#include "nbd/server.h"

namespace farblk {

// Serves a mapping on an NBD listener, under its export's name and as the default export.
class ListenerFrontend final : public Frontend, private nbd::Catalog {
 public:
  // Takes the address at once. Clients that come before start() wait in the backlog.
  ListenerFrontend(UringLoop& loop, const FrontendOptions& options);
  ~ListenerFrontend() override { remove_socket_file(); }

  void start(nbd::Offer offer, std::function<void(const Error*)> ready) override;
  std::string address() const override { return uri_.to_string(); }
  void resized(const Geometry& geometry) override { offer_.geometry = geometry; }
  void reload_keys() override { server_.reload_tls(tls_); }
  std::string usage() const override;
  bool expects_successor() const override { return server_.client_count() > 0; }
  void stop(Ending ending, std::function<void()> stopped) override;
  void abandon() override { server_.drop_clients(); }

 private:
  std::vector<std::string> list(const Peer&) override { return {offer_.name}; }
  std::optional<nbd::Offer> find(const std::string& name, const Peer& peer) override;
  void remove_socket_file();

  Uri uri_;
  TlsOptions tls_;
  nbd::Offer offer_;
  nbd::Server server_;
  std::vector<Fd> listeners_;  // One for each address of the host, until start().
  std::string socket_file_;
  std::function<void(const Error*)> ready_;
  Task announce_;
};

}  // namespace farblk
