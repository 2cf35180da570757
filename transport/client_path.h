// One path of a client session: it connects, watches for silence, and connects again.
#pragma once

#include "farblk/client.h"
#include "transport/link.h"

namespace farblk {

class ClientSession;

// Silence is counted in ticks, not in time, so that a pause of this process condemns no path.
inline constexpr int kTicksPerTimeout = 6;

class ClientPath final : ClientLinkEvents {
 public:
  ClientPath(ClientSession& session, std::uint32_t id, const std::string& uri);

  void start();
  void stop(std::string_view why);   // Until start().
  void retry_after(Duration pause);  // Closes it if it is up. Nothing happens if it is stopped.
  void tick(bool is_only_path);
  void fail_checksum();

  bool is_up() const { return state_ == State::up; }
  // It has been silent for a while, so new requests should go elsewhere.
  bool is_suspect() const { return silent_ticks_ > 0; }
  bool awaits_heartbeat() const { return heartbeat_sent_.has_value(); }
  // Its last attempt reached a server, but not the one that has the session.
  bool leads_elsewhere() const { return leads_elsewhere_; }
  bool is_standby() const { return info_.standby; }
  Duration latency() const { return info_.latency; }
  std::uint32_t id() const { return info_.id; }
  const Uri& uri() const { return uri_; }
  std::size_t first_address() const { return first_address_; }
  const Peer& peer() const { return info_.peer; }
  const Incarnation& incarnation() const { return incarnation_; }
  ClientLink* link() const { return link_.get(); }  // Null while it is down.
  PathStats& stats() { return info_.stats; }
  PathInfo info() const;

 private:
  enum class State : std::uint8_t { stopped, waiting, connecting, up };

  void on_timer();
  void connect();
  bool try_another_address();
  ClientLink* drop_link();  // The closed link, if any, lasts until the end of the turn.
  void go_down(int error, std::string why, std::optional<Refusal> refusal = {});
  void report(PathEvent::Kind kind, int error = 0, std::optional<Refusal> refusal = {});

  void on_resolved() override;
  void on_accepted_by_kernel() override;
  void on_connected(const Welcome& welcome) override;
  void on_refused(const Refusal& refusal) override;
  void on_response(const LinkResponse& response) override;
  void on_heartbeat_answered() override;
  void on_control(ConstBytes message) override;
  void on_failed(const Error& error) override;

  ClientSession& session_;
  Uri uri_;
  PathInfo info_;
  Incarnation incarnation_;
  State state_ = State::stopped;
  std::unique_ptr<ClientLink> link_;
  std::shared_ptr<void> leftover_;  // See DialParameters.
  Timer timer_;                     // The pause before an attempt, or the attempt's timeout.
  bool timeout_extended_ = false;
  bool was_up_ = false, leads_elsewhere_ = false;
  int failed_attempts_ = 0;
  std::size_t first_address_ = 0;     // Of the host's. It stays on the one that worked.
  std::size_t addresses_failed_ = 0;  // In this attempt.
  Duration pause_{};
  std::optional<TimePoint> heartbeat_sent_;
  std::uint64_t arrivals_seen_ = 0;
  int silent_ticks_ = 0;
};

}  // namespace farblk
