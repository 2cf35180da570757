#pragma once

#include "block/frontend.h"
#include "core/loop/offload.h"
#include "core/net/tls_credentials.h"
#include "nbd/server.h"
#include "nbd/sole_writer.h"

namespace farblk {

// Serves a mapping on an NBD listener, under its export's name and as the default export.
class ListenerFrontend final : public Frontend, private Catalog {
 public:
  // Takes the address at once. Clients that come before start() wait in the backlog.
  ListenerFrontend(SystemLoop& loop, const FrontendOptions& options);
  ~ListenerFrontend() override {
    if (!socket_file_.empty()) unlink(socket_file_.c_str());
  }

  void start(Offer offer, std::function<void(const Error*)> ready) override;
  std::string address() const override { return uri_.to_string(); }
  void resized(const Geometry& geometry) override { offer_.geometry = geometry; }
  void reload_keys() override;
  std::string usage() const override;
  bool expects_successor() const override { return server_.client_count() > 0; }
  void stop(Ending ending, std::function<void()> stopped) override;
  void abandon() override { server_.drop_clients(); }

 private:
  std::vector<std::string> list(const Peer& peer) override;
  void find(const std::string& name, const Peer& peer, Found found) override;

  std::string mapping_name_;
  Uri uri_;
  AccessRules access_;
  std::shared_ptr<nbd::SoleWriter> writer_;
  TlsOptions tls_;
  Offer offer_;
  nbd::Server server_;
  std::vector<Fd> listeners_;  // One for each address of the host, until start().
  std::string socket_file_;
  std::function<void(const Error*)> ready_;
  Task announce_;
  Offloader key_reader_, file_remover_;
};

}  // namespace farblk
