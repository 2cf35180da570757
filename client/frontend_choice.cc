#include "block/frontend.h"

#include "nbd/device_frontend.h"
#include "nbd/listener_frontend.h"

namespace farblk {

std::unique_ptr<Frontend> make_frontend(UringLoop& loop, const FrontendOptions& options) {
  if (!options.device.empty()) return std::make_unique<DeviceFrontend>(loop, options);
  return std::make_unique<ListenerFrontend>(loop, options);
}

}  // namespace farblk
