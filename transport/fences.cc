#include "transport/fences.h"

#include <algorithm>

#include "core/log.h"
#include "protocol/control.h"
#include "transport/client_session.h"

namespace farblk {
namespace {

constexpr int kTicksPerProbe = 5;  // Each probe leaves lines in the kernel server's log.
constexpr int kTicksPerProbeTimeout = 25;

}  // namespace

Fence& Fences::add(const Incarnation& failed, ClientLink& closed) {
  Fence& fence = owed_.emplace_back();
  fence.incarnation = failed;
  fence.instance = session_.server().instance;
  fence.stop = closed.pending_stop([this, &fence] {
    fence.stop.reset();
    session_.time_out_overdue(fence);
    if (fence.is_confirmed) lift(fence);
  });
  return fence;
}

void Fences::switch_to(const Uuid& instance) {
  dormant_.splice(dormant_.end(), owed_);
  for (auto next = dormant_.begin(); next != dormant_.end();) {
    const auto fence = next++;
    fence->instance == instance ? owed_.splice(owed_.end(), dormant_, fence) : drop_probe(*fence);
  }
}

// This connection was made after its path failed, so its Welcome is newer than the server that owes
// that path's fence. A server makes a session anew only once the old one has drained.
void Fences::on_path_up(const Incarnation& path) {
  std::erase_if(dormant_, [&](const Fence& fence) { return fence.incarnation.path == path.path; });
}

void Fences::pursue(Fence& fence) {
  if (fence.is_confirmed) return;
  if (!session_.peer().is_farblk) return probe_kernel(fence);
  // On every path, since any of them may be dead as well.
  session_.send_on_every_path(encode_fence(ControlType::fence, fence.incarnation));
}

void Fences::pursue_all() {
  for (Fence& fence : owed_) pursue(fence);
}

void Fences::probe_kernel(Fence& fence) {
  if (fence.probe) {
    const int pause = fence.probe->has_ended() ? kTicksPerProbe : kTicksPerProbeTimeout;
    if (++fence.ticks_since_probe < pause) return;
  }
  const ClientPath* live = session_.choose_path();
  if (live == nullptr) return;
  drop_probe(fence);
  fence.ticks_since_probe = 0;
  const Incarnation dead = fence.incarnation;
  try {
    fence.probe = std::make_shared<KernelProbe>(
        [&](ClientLinkEvents& events) {
          return session_.network().dial(session_.loop(), live->uri(),
                                         session_.dial_parameters(dead, live->first_address()),
                                         events);
        },
        [this, dead] { confirm(dead); });
  } catch (const Error& error) {
    log::at(session_.options().peer_log_level, "session {}: cannot ask about a failed path: {}",
            session_.name(), error.what());
  }
}

void Fences::drop_probe(Fence& fence) {
  if (!fence.probe) return;
  fence.probe->close();
  session_.loop().dispose(std::move(fence.probe));
}

void Fences::drop_probes() {
  for (Fence& fence : owed_) drop_probe(fence);
}

// It accepts a path only once its earlier connection has drained. This cannot wait until the path
// is up: an attempt that never gets so far looks to a probe like that earlier connection.
void Fences::on_accepted_by_kernel(const Incarnation& path) {
  if (session_.peer().is_farblk) return;
  for (auto next = owed_.begin(); next != owed_.end();) {
    const Incarnation fenced = next++->incarnation;
    if (fenced.path == path.path) confirm(fenced);
  }
}

void Fences::confirm(const Incarnation& incarnation) {
  const auto fence = std::ranges::find(owed_, incarnation, &Fence::incarnation);
  if (fence == owed_.end()) return;
  fence->is_confirmed = true;
  drop_probe(*fence);
  if (!fence->stop) lift(*fence);
}

void Fences::lift(Fence& fence) {
  List<Strandable> freed;
  freed.splice(fence.stranded);
  std::erase_if(owed_, [&](const Fence& other) { return &other == &fence; });
  session_.send_again(freed);
}

void Fences::abandon_all(const std::function<void()>& fail_requests) {
  for (Fence& fence : owed_) {
    fence.abandoned = true;
    fence.stop.reset();
  }
  fail_requests();
  std::erase_if(owed_, [](const Fence& fence) { return fence.is_confirmed; });
}

}  // namespace farblk
