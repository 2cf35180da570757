// rdma://, which connects through the RDMA connection manager as Linux's RTRS does.
#pragma once

#include "core/loop/system_loop.h"
#include "transport/link.h"

namespace farblk::rdma {

void check_cm_uri(const Uri& uri);
std::unique_ptr<ClientLink> dial_cm(SystemLoop& loop, const Uri& uri,
                                    const DialParameters& parameters, ClientLinkEvents& events);
std::unique_ptr<LinkListener> listen_cm(SystemLoop& loop, const Uri& uri,
                                        const ListenParameters& parameters);

}  // namespace farblk::rdma
