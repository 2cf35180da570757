#include "core/net/acceptor.h"

#include <fcntl.h>
#include <poll.h>

#include "core/log.h"
#include "core/net/socket.h"
#include "core/text.h"

namespace farblk {

Acceptor::Acceptor(SystemLoop& loop, Fd listener, std::function<void(Fd)> accepted)
    : listener_(std::move(listener)),
      accepted_(std::move(accepted)),
      watcher_(loop, [this](int) { accept_some(); }),
      pause_(loop, [this] { watch(); }) {
  // A socket that systemd hands over blocks.
  fcntl(socket(), F_SETFL, fcntl(socket(), F_GETFL) | O_NONBLOCK);
  watch();
}

void Acceptor::watch() { watcher_.watch(socket(), POLLIN); }

void Acceptor::accept_some() {
  constexpr int kPerTurn = 32;
  for (int i = 0; i < kPerTurn; ++i) {
    Fd connection(accept4(socket(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (connection) {
      disable_nagle(connection.get());
      accepted_(std::move(connection));
    } else if (errno == EAGAIN) {
      break;
    } else if (errno != ECONNABORTED && errno != EINTR) {
      // The connection stays in the backlog, so watching again at once would spin.
      log::warning("cannot accept a connection: {}; if this lasts, raise the open-file limit",
                   errno_text(errno));
      pause_.start(std::chrono::milliseconds(100));
      return;
    }
  }
  watch();
}

}  // namespace farblk
