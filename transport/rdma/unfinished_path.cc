#include "transport/rdma/unfinished_path.h"

#include <poll.h>

#include "transport/rdma/background.h"

namespace farblk::rdma {

UnfinishedPath::UnfinishedPath(SystemLoop& loop, Path::Pointer path)
    : path_(std::move(path)),
      reader_(loop, helpers_for(Chore::build)),
      watcher_(loop, [this](int) { read_event(); }) {
  watcher_.watch(path_->cm_channel->fd, POLLIN);
}

// Deleting a device waits for its paths, so this one must not sit that out.
void UnfinishedPath::read_event() {
  reader_.fetch([path = path_] { return next_cm_event(path->cm_channel.get()); },
                [this](const std::optional<CmEvent>& event, const Error* /*error*/) {
                  if (event && !ends_connection(*event)) {
                    return watcher_.watch(path_->cm_channel->fd, POLLIN);
                  }
                  path_->must_disconnect_surely = !event;
                  path_.reset();
                });
}

}  // namespace farblk::rdma
