// verbs://, which connects its queue pairs by hand after an exchange over TCP.
#pragma once

#include "core/loop/system_loop.h"
#include "transport/link.h"

namespace farblk::rdma {

void check_verbs_uri(const Uri& uri);
std::unique_ptr<ClientLink> dial_verbs(SystemLoop& loop, const Uri& uri,
                                       const DialParameters& parameters, ClientLinkEvents& events);
std::unique_ptr<LinkListener> listen_verbs(SystemLoop& loop, const Uri& uri,
                                           const ListenParameters& parameters);

}  // namespace farblk::rdma
