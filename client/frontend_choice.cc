#include "client/frontend_choice.h"

#include "nbd/device_frontend.h"
#include "nbd/listener_frontend.h"

namespace farblk {

std::unique_ptr<Frontend> make_frontend(UringLoop& loop, const MappingOptions& mapping,
                                        const Uuid& owner) {
  const auto at = [&](const std::string& address) {
    return FrontendOptions{address, mapping.name, owner, mapping.session.outage_limit,
                           mapping.session.tls};
  };
  // A new front-end is one more line here.
  if (!mapping.device.empty()) return std::make_unique<DeviceFrontend>(loop, at(mapping.device));
  return std::make_unique<ListenerFrontend>(loop, at(mapping.nbd_uri));
}

}  // namespace farblk
