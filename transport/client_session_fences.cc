// The fences of a client's session. A request that a failed path left stranded waits for one, or
// its old copy could land on top of a newer write.
#include <algorithm>

#include "core/log.h"
#include "protocol/control.h"
#include "transport/client_session.h"

namespace farblk {
namespace {

constexpr int kTicksPerProbe = 5;  // Each probe leaves lines in the kernel server's log.
constexpr int kTicksPerProbeTimeout = 25;

}  // namespace

void ClientSession::switch_fences_to(const Uuid& instance) {
  dormant_fences_.splice(dormant_fences_.end(), fences_);
  for (auto next = dormant_fences_.begin(); next != dormant_fences_.end();) {
    const auto fence = next++;
    if (fence->instance == instance) {
      fences_.splice(fences_.end(), dormant_fences_, fence);
    } else {
      drop_probe(*fence);
    }
  }
}

void ClientSession::pursue(Fence& fence) {
  if (fence.is_confirmed) return;
  if (!peer_.is_farblk) {
    probe_kernel(fence);
    return;
  }
  // On every path, since any of them may be dead as well.
  for (const auto& path : paths_) {
    if (path->is_up())
      path->link()->send_control(encode_fence(ControlType::fence, fence.incarnation));
  }
}

void ClientSession::probe_kernel(Fence& fence) {
  if (fence.probe) {
    const int pause = fence.probe->has_ended() ? kTicksPerProbe : kTicksPerProbeTimeout;
    if (++fence.ticks_since_probe < pause) return;
  }
  const ClientPath* live = chooser_.choose(paths_, server_.limits.queue_depth);
  if (live == nullptr) return;
  drop_probe(fence);
  fence.ticks_since_probe = 0;
  const Incarnation dead = fence.incarnation;
  try {
    fence.probe = std::make_shared<KernelProbe>(
        [&](ClientLinkEvents& events) {
          return network().dial(loop_, live->uri(), dial_parameters(dead, live->first_address()),
                                events);
        },
        [this, dead] { on_fenced(dead); });
  } catch (const Error& error) {
    log::at(options_.peer_log_level, "session {}: cannot ask about a failed path: {}", name(),
            error.what());
  }
}

void ClientSession::drop_probe(Fence& fence) {
  if (!fence.probe) return;
  fence.probe->close();
  loop_.dispose(std::move(fence.probe));
}

// It accepts a path only once its earlier connection has drained. This cannot wait until the path
// is up: an attempt that never gets so far looks to a probe like that earlier connection.
void ClientSession::on_accepted_by_kernel(const ClientPath& path) {
  if (peer_.is_farblk) return;
  for (auto next = fences_.begin(); next != fences_.end();) {
    const Incarnation fenced = next++->incarnation;
    if (fenced.path == path.incarnation().path) on_fenced(fenced);
  }
}

void ClientSession::on_fenced(const Incarnation& incarnation) {
  const auto fence = std::ranges::find(fences_, incarnation, &Fence::incarnation);
  if (fence == fences_.end()) return;
  fence->is_confirmed = true;
  drop_probe(*fence);
  if (!fence->stop) lift(*fence);
}

void ClientSession::on_stopped(Fence& fence) {
  fence.stop.reset();
  for (SlotState& slot : slots_) {
    if (slot.fence == &fence && slot.is_overdue) time_out(slot);
  }
  if (fence.is_confirmed) lift(fence);
}

void ClientSession::lift(Fence& fence) {
  while (SlotState* slot = fence.stranded.pop_front()) {
    slot->fence = nullptr;
    waiting_.push_back(*slot);
  }
  std::erase_if(fences_, [&](const Fence& other) { return &other == &fence; });
  dispatch_waiting();
}

}  // namespace farblk
