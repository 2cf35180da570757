#include "client/frontend.h"

#include "client/device_frontend.h"
#include "client/listener_frontend.h"

namespace farblk {

std::unique_ptr<Frontend> make_frontend(UringLoop& loop, const FrontendOptions& options) {
  if (!options.device.empty()) return std::make_unique<DeviceFrontend>(loop, options);
  return std::make_unique<ListenerFrontend>(loop, options);
}

}  // namespace farblk
