// Which sockets the daemon's listeners get, at a start or a reload.
#pragma once

#include <memory>

#include "core/net/listening_socket.h"

namespace farblk {

Uri default_listener();  // On loopback.

struct PlannedListener {
  std::string setting;  // Equal for the addresses of one host's name, and while it is unchanged.
  Uri uri;
  // Null for a scheme that has none, and where an old socket must first make way.
  std::shared_ptr<ListeningSocket> socket;
};
using ListenerPlan = std::vector<PlannedListener>;

// The sockets that the daemon has already.
struct SocketStock {
  struct Activated {
    std::shared_ptr<ListeningSocket> socket;
    std::string name;  // The unit's FileDescriptorName=.
  };
  std::vector<Activated> activated;  // They are used whether a setting names them or not.
  ListenerPlan present;              // Those of a predecessor have no setting.
};

// It binds the new sockets and disturbs no old one. With nothing else to listen on, it takes the
// default. It may block, and throws.
ListenerPlan plan_listeners(std::vector<Uri> wanted, const SocketStock& stock);

}  // namespace farblk
