// One connection of one path, on the server. After it closes, it stays until the service has ended
// all its requests, since they use its slots.
#pragma once

#include "transport/link.h"

namespace farblk {

class ServerSession;

class ServerPath final : ServerLinkEvents {
 public:
  ServerPath(ServerSession& session, PathInfo info, Incoming& incoming, const Welcome& welcome);

  void close();
  // Closes it for a fault of the peer or the network.
  void fail(std::string_view why);
  void tick();
  // A checksum has to be taken from bytes that cannot change before they are sent.
  bool prefers_mapped() const { return is_open() && !checksums_ && link_->prefers_mapped(); }
  void respond(const LinkRequest& request, int status, MappedBytes* mapped = nullptr);

  bool is_open() const { return info_.connected; }
  bool is_drained() const { return !is_open() && info_.stats.in_flight == 0; }
  ServerSession& session() const { return session_; }
  const Incarnation& incarnation() const { return incarnation_; }
  std::uint32_t id() const { return info_.id; }
  const Peer& peer() const { return info_.peer; }
  ServerLink& link() const { return *link_; }
  PathStats& stats() { return info_.stats; }
  PathInfo info() const;

  bool fence_requested = false;

 private:
  void fail_checksum();
  void on_request(const LinkRequest& request) override;
  void on_heartbeat_answered() override {}
  void on_control(ConstBytes bytes) override;
  void on_failed(const Error& error) override;

  ServerSession& session_;
  PathInfo info_;
  Incarnation incarnation_;
  bool checksums_;
  std::uint64_t arrivals_seen_ = 0;
  int silent_ticks_ = 0;
  int idle_ticks_ = 0;
  TimePoint accepted_at_;
  std::unique_ptr<ServerLink> link_;
};

inline constexpr int kServerTicksPerTimeout = 4;

}  // namespace farblk
