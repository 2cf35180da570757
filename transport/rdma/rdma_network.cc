#include "transport/rdma/rdma_network.h"

#include "transport/rdma/cm_link.h"
#include "transport/rdma/verbs_link.h"

namespace farblk {
namespace {

class RdmaNetwork final : public Network {
 public:
  void check(const Uri& uri, const TlsOptions& /*tls*/) const override {
    (is_by_hand(uri) ? rdma::check_verbs_uri : rdma::check_cm_uri)(uri);
  }

  std::unique_ptr<ClientLink> dial(EventLoop& loop, const Uri& uri,
                                   const DialParameters& parameters,
                                   ClientLinkEvents& events) override {
    return (is_by_hand(uri) ? rdma::dial_verbs : rdma::dial_cm)(SystemLoop::of(loop), uri,
                                                                parameters, events);
  }

  std::unique_ptr<LinkListener> listen(EventLoop& loop, const Uri& uri,
                                       const ListenParameters& parameters) override {
    return (is_by_hand(uri) ? rdma::listen_verbs : rdma::listen_cm)(SystemLoop::of(loop), uri,
                                                                    parameters);
  }

 private:
  static bool is_by_hand(const Uri& uri) { return uri.scheme == "verbs"; }
};

}  // namespace

Network& rdma_network() {
  static RdmaNetwork network;
  return network;
}

}  // namespace farblk
