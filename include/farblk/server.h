// The serving side of libfarblk. See libfarblk(3).
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "farblk/loop.h"
#include "farblk/types.h"

namespace farblk {

class ServerSession;
class ServerCore;
class ListenerCore;
struct RequestState;

// A handle to one client's session, for use on the session's loop. It may be kept after the
// session has ended: queries still answer, and actions fail or do nothing.
class FARBLK_API Session {
 public:
  explicit Session(std::shared_ptr<ServerSession> session) : session_(std::move(session)) {}

  const std::string& name() const;
  Uuid id() const;           // Chosen by the client, which keeps it when it reconnects.
  const Peer& peer() const;  // Of the path that created the session.
  Limits limits() const;
  Loop& loop() const;
  bool is_open() const;

  // What the client sent when it connected. The reply must be set from Service::connected.
  ConstBytes private_data() const;
  void set_reply_private_data(ConstBytes data);

  // The service's own state, dropped after Service::disconnected.
  void set_state(std::shared_ptr<void> state);
  template <class T>
  T* state() const {
    return static_cast<T*>(raw_state());
  }

  // Sends the parts as one message. Returns 0, EMSGSIZE, ENOTCONN, ENOBUFS or EOPNOTSUPP.
  int send(std::span<const ConstBytes> parts);

  // `handler` is called soon after a path has closed, until the session ends.
  void on_path_closed(std::function<void()> handler);

  std::vector<PathInfo> paths() const;
  void disconnect_path(std::uint32_t id);
  void reset_stats(std::uint32_t id);
  void close();

  bool operator==(const Session&) const = default;

 private:
  void* raw_state() const;
  std::shared_ptr<ServerSession> session_;
};

// A handle to one request, cheap to copy. Once it is answered, header() and data() are empty.
class FARBLK_API Request {
 public:
  Request() = default;
  Request(RequestState* state, std::uint64_t use) : state_(state), use_(use) {}

  ConstBytes header() const;
  // The slot, page-aligned: what the client wrote, or the room to fill for its read.
  Bytes data() const;
  std::uint32_t slot() const;  // Below the queue depth, and held by one request at a time.
  // The client's buffer that a read named, where resp_rdma puts the data.
  BufferDescriptor target() const;
  // On the session's loop: whether resp_mapped() would spare this read a copy just now.
  bool prefers_mapped() const;
  // On the session's loop: whether its path has closed. No answer then reaches the client, which
  // sends the request again once this one has ended.
  bool is_abandoned() const;

 private:
  friend int resp_rdma(Request request, int status);
  friend int resp_mapped(Request request, MappedBytes data);
  bool is_open() const;
  RequestState* state_ = nullptr;
  std::uint64_t use_ = 0;
};

// Ends a request with 0 or an errno value: sends a successful read's data, then the completion,
// and frees the slot. Any thread. Returns 0, or EALREADY if the request had ended.
FARBLK_API int resp_rdma(Request request, int status);
// On the session's loop: ends a read with `data` in place of the slot's contents. The file is read
// within this turn of the loop; if that fails, the request or else its path does. Returns 0,
// EALREADY, or EINVAL unless it is a read of just that size.
FARBLK_API int resp_mapped(Request request, MappedBytes data);

// All calls for one session come on its loop.
class FARBLK_API Service {
 public:
  virtual ~Service() = default;

  // A refused session gets no further event.
  virtual std::optional<Refusal> connected(Session& /*session*/) { return std::nullopt; }
  // A further path, or one that returns.
  virtual std::optional<Refusal> path_joining(Session& /*session*/, const Peer& /*peer*/) {
    return std::nullopt;
  }
  // No more requests will come. Those still open must be ended.
  virtual void disconnecting(Session& /*session*/) {}
  // Every request has ended and the slots are freed.
  virtual void disconnected(Session& /*session*/) {}

  // The client wrote, or wants to read. Return 0 and call resp_rdma, now or later; or return an
  // errno value, which ends the request. An exception ends it too.
  virtual int data_received(Session& session, Request request) = 0;
  virtual int write_requested(Session& session, Request request) = 0;

  virtual void message_received(Session& /*session*/, ConstBytes /*message*/) {}
};

struct ServerOptions {
  Limits limits{.queue_depth = 128, .max_io_size = 128 << 10};
  std::uint32_t max_sessions = 4096;
  std::uint32_t max_sessions_per_address = 2048;
  std::uint32_t max_paths_per_session = 16;
  std::uint32_t max_connections_per_path = 1025;  // A kernel client opens one per CPU, plus one.
  std::uint32_t max_handshakes = 1024;            // Unfinished ones, per listener.
  std::uint64_t max_registered_bytes = std::uint64_t{4} << 30;
  std::chrono::milliseconds handshake_timeout{10'000};
  std::chrono::milliseconds path_timeout{10'000};  // Silence after which a path is dropped.
  LogLevel peer_log_level = LogLevel::warning;     // For failures that a peer causes.
  TlsOptions tls;
  std::vector<Loop*> workers;  // Sessions are spread over these; if empty, the server's own loop.
  Network* network = nullptr;
};

struct ListenOptions {
  int backlog = 4096;  // Clamped to the system's maximum.
  int socket = -1;     // For stream links: a listening socket to take over instead of binding.
  // Sees each peer before any service does, and may reject it.
  std::function<std::optional<Refusal>(const Peer&, ConstBytes private_data)> screen;
};

// Accepts paths until it is destroyed, which leaves their sessions running.
class FARBLK_API Listener {
 public:
  explicit Listener(std::unique_ptr<ListenerCore> core);
  Listener(Listener&&) noexcept;
  Listener& operator=(Listener&&) noexcept;
  ~Listener();

  std::string uri() const;  // With the port that was bound.
  int backlog() const;

 private:
  std::unique_ptr<ListenerCore> core_;
};

class FARBLK_API Server {
 public:
  explicit Server(Loop& loop, ServerOptions options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Ends any remaining sessions at once, without waiting for their requests. Worker loops must
  // have stopped.
  ~Server();

  void register_service(const std::string& name, Service& service);
  // Ends the service's sessions, then calls `done`. The service must live until then.
  void unregister_service(const std::string& name, std::function<void()> done);

  [[nodiscard]] Listener listen(const std::string& uri, ListenOptions options = {});

  // Reads the credentials again and drops the paths that they no longer admit.
  void reload_tls(const TlsOptions& tls);

 private:
  std::shared_ptr<ServerCore> core_;
};

}  // namespace farblk
