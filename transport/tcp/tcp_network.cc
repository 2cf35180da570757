#include "transport/tcp/tcp_network.h"

#include "core/net/tls_credentials.h"
#include "transport/tcp/tcp_client_link.h"
#include "transport/tcp/tcp_listener.h"

namespace farblk {
namespace {

class TcpNetwork final : public Network {
 public:
  void check(const Uri& uri, const TlsOptions& tls) const override {
    uri.allow_only({"src", "standby"});
    if (uri.scheme == "tls")
      load_credentials(tls, TlsCredentials::Role::client)->choose_key(uri.user);
  }
  std::unique_ptr<ClientLink> dial(EventLoop& loop, const Uri& uri,
                                   const DialParameters& parameters,
                                   ClientLinkEvents& events) override {
    return std::make_unique<TcpClientLink>(SystemLoop::of(loop), uri, parameters, events);
  }
  std::unique_ptr<LinkListener> listen(EventLoop& loop, const Uri& uri,
                                       const ListenParameters& parameters) override {
    uri.allow_only({});
    return std::make_unique<TcpListener>(SystemLoop::of(loop), uri, parameters);
  }
};

}  // namespace

Network& tcp_network() {
  static TcpNetwork network;
  return network;
}

}  // namespace farblk
