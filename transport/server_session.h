// One client's session on the server. All but the constructor runs on its own loop.
#pragma once

#include "transport/request_state.h"
#include "transport/server_path.h"

namespace farblk {

// A connection on its way to a session.
struct Arrival {
  std::shared_ptr<Incoming> connection;
  Uri listener;

  const Hello& hello() const { return connection->hello(); }
  Peer peer() const;
  void reject(EventLoop& loop, const Refusal& refusal, LogLevel level) const;
};

class ServerSession : public std::enable_shared_from_this<ServerSession> {
 public:
  // `ended` is called once, after the service's last event.
  ServerSession(EventLoop& loop, std::shared_ptr<const ServerOptions> options, Service& service,
                const Arrival& first, std::function<void()> ended);

  // Accepts or rejects the path. False if the session has ended, so that the path needs a new one.
  bool admit(const Arrival& arrival);
  void close();
  // Ends it now, taking its open requests away from the service.
  void abort();

  // For Session, which documents them.
  const std::string& name() const { return name_; }
  const Uuid& id() const { return id_; }
  const Peer& peer() const { return peer_; }
  const std::string& private_data() const { return private_data_; }
  bool is_open() const { return stage_ == Stage::open; }
  int send(std::span<const ConstBytes> parts);
  std::vector<PathInfo> path_infos() const;
  ServerPath* find_path(std::uint32_t id) const;
  std::string reply_private_data;
  std::shared_ptr<void> state;
  std::function<void()> path_closed_handler;

  // For its paths and requests.
  EventLoop& loop() const { return loop_; }
  const ServerOptions& options() const { return *options_; }
  void on_request(ServerPath& path, const LinkRequest& request);
  void on_message(ConstBytes message);
  void on_path_closed(ServerPath& path);
  void fence(const Incarnation& incarnation, ServerPath& asker);
  void complete(RequestState& request, int status, MappedBytes* mapped = nullptr);

 private:
  // `closing` has no open path; `draining` is once the service has been told.
  enum class Stage : std::uint8_t { starting, open, closing, draining, ended };

  std::optional<Refusal> start();
  std::optional<Refusal> objection_to(const Arrival& arrival);
  void add_path(const Arrival& arrival);
  void serve(RequestState& request);
  void advance();
  void remove_drained_paths();
  void end();
  void tick();
  // Keeps a service's exception from unwinding the loop. Returns an errno value.
  template <class Call>
  int call_service(Call call);

  EventLoop& loop_;
  std::shared_ptr<const ServerOptions> options_;
  Service& service_;
  std::function<void()> ended_;
  Uuid id_;
  std::string name_, private_data_;
  Peer peer_;
  Uuid instance_{};
  Stage stage_ = Stage::starting;
  bool has_untold_closing_ = false;
  std::optional<Session> handle_;  // Keeps us alive until we end.

  std::vector<std::unique_ptr<ServerPath>> paths_;
  std::uint32_t last_path_id_ = 0;
  // Of each path's last connection, since a path is dropped for the first error.
  std::vector<std::pair<Uuid, std::uint64_t>> checksum_errors_;
  std::vector<RequestState*> slots_;  // What the service holds.
  List<RequestState> parked_;         // Retries that wait for their slot's original to end.
  List<RequestState> spare_;
  Task advance_;
  Timer tick_;
};

}  // namespace farblk
