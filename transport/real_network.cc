#include "core/net/socket.h"
#include "transport/link.h"
#include "transport/rdma/rdma_network.h"
#include "transport/tcp/tcp_network.h"

namespace farblk {
namespace {

Network& network_for(const Uri& uri) {
  if (uri.scheme == "tcp" || uri.scheme == "tls") return tcp_network();
  if (uri.scheme == "rdma" || uri.scheme == "verbs") return rdma_network();
  throw Error(EINVAL, "cannot use " + uri.to_string() + " as a path", "it is an NBD address",
              "use tcp://, tls://, rdma:// or verbs://");
}

// One listener for each address of a host.
struct ListenerGroup final : LinkListener {
  Uri uri() const override { return members.front()->uri(); }
  std::vector<std::unique_ptr<LinkListener>> members;
};

class RealNetwork final : public Network {
 public:
  void check(const Uri& uri, const TlsOptions& tls) const override {
    network_for(uri).check(uri, tls);
  }
  std::unique_ptr<ClientLink> dial(EventLoop& loop, const Uri& uri,
                                   const DialParameters& parameters,
                                   ClientLinkEvents& events) override {
    return network_for(uri).dial(loop, uri, parameters, events);
  }
  std::unique_ptr<LinkListener> listen(EventLoop& loop, const Uri& uri,
                                       const ListenParameters& parameters) override {
    Network& network = network_for(uri);
    if (parameters.socket >= 0) return network.listen(loop, uri, parameters);
    auto group = std::make_unique<ListenerGroup>();
    listen_on_each_address(uri, [&](const Uri& one) {
      return group->members.emplace_back(network.listen(loop, one, parameters))->uri().port;
    });
    return group;
  }
};

}  // namespace

Network& real_network() {
  static RealNetwork network;
  return network;
}

}  // namespace farblk
