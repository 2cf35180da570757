// Where the daemon listens: the addresses in its settings, and the sockets that systemd passes in.
#pragma once

#include <vector>

#include "core/net/uri.h"
#include "farblk/server.h"
#include "nbd/server.h"

namespace farblk {

bool needs_tls(const Uri& listener);

class Listeners {
 public:
  // With nothing else to listen on, listens on loopback. Throws.
  Listeners(Server& sessions, nbd::Server& nbd, const std::vector<Uri>& wanted);

  const std::vector<std::string>& uris() const { return uris_; }  // With the ports that were bound.

 private:
  void add(const Uri& uri, Fd inherited);
  std::string listen(const Uri& uri, Fd inherited);

  Server& sessions_;
  nbd::Server& nbd_;
  std::vector<Listener> for_sessions_;  // The NBD server keeps its own.
  std::vector<std::string> uris_;
  std::vector<std::string> further_uris_;  // Of hosts with several addresses.
};

}  // namespace farblk
