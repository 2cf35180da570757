#include "daemon/targets/rnbd/block_service.h"

#include "core/log.h"
#include "daemon/targets/rnbd/block_session.h"

namespace farblk {

std::vector<Session> BlockService::sessions() const {
  const std::lock_guard lock(mutex_);
  return sessions_;
}

// A session that has ended has no state.

std::vector<OpenedExport> BlockService::opened_by(const Session& session) {
  const auto* state = session.state<BlockSession>();
  return state != nullptr ? state->opened() : std::vector<OpenedExport>();
}

void BlockService::force_close(const Session& session, const Export& offer) {
  if (auto* state = session.state<BlockSession>()) state->force_close(offer);
}

void BlockService::recheck_access(const Session& session) {
  if (auto* state = session.state<BlockSession>()) state->recheck_access();
}

void BlockService::end_if_cut_off(const Session& session) {
  const auto* state = session.state<BlockSession>();
  // Linux's client would fail its I/O instead.
  if (state == nullptr || !session.peer().is_farblk || !state->is_cut_off()) return;
  log::warning("session {}: closing it, since its disks are out of reach", session.name());
  Session(session).close();
}

void BlockService::announce_resize(const Session& session) {
  // If it is lost with its path, the client asks by itself when a path changes.
  const rnbd::Header notice{rnbd::kResizeNotice};
  Session(session).send(std::array{wire_bytes(notice)});
}

std::optional<Refusal> BlockService::connected(Session& session) {
  session.set_state(
      std::make_shared<BlockSession>(session, control_, catalog_, standstills_, groups_));
  const std::lock_guard lock(mutex_);
  sessions_.push_back(session);
  return std::nullopt;
}

std::optional<Refusal> BlockService::path_joining(Session& session, const Peer& peer) {
  if (session.state<BlockSession>()->admits(peer)) return std::nullopt;
  return Refusal{RefusalCode::not_allowed,
                 "the session has an export open that " + peer.address + " may not use",
                 "add that address to the export's allow= rules"};
}

void BlockService::disconnecting(Session& session) { session.state<BlockSession>()->close_all(); }

void BlockService::disconnected(Session& session) {
  session.state<BlockSession>()->reap();
  const std::lock_guard lock(mutex_);
  std::erase(sessions_, session);
}

int BlockService::data_received(Session& session, Request request) {
  return session.state<BlockSession>()->handle(request, true);
}

int BlockService::write_requested(Session& session, Request request) {
  return session.state<BlockSession>()->handle(request, false);
}

}  // namespace farblk
