#include "client/frontend.h"

#include "client/listener_frontend.h"

namespace farblk {

std::unique_ptr<Frontend> make_frontend(UringLoop& loop, const FrontendOptions& options) {
  return std::make_unique<ListenerFrontend>(loop, options);
}

}  // namespace farblk
