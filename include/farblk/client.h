// The requesting side of libfarblk. See libfarblk(3).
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

class ClientSession;
struct BufferState;

enum class Policy : std::uint8_t { round_robin, min_inflight, min_latency };

inline constexpr std::chrono::milliseconds kForever = std::chrono::milliseconds::max();

struct ClientOptions {
  std::string service;
  std::vector<std::string> paths;  // "?standby" marks one for use only while no other is up.
  std::string session_name;        // Unique on the server. Empty: made from the hostname.
  Uuid owner{};  // If not zero, a session of this name and owner is replaced, not refused.
  std::string private_data;
  Policy policy = Policy::min_inflight;
  bool checksum = false;
  std::chrono::milliseconds outage_limit{600'000};  // How long requests wait with no path up.
  std::chrono::milliseconds path_timeout{1200};     // Silence after which a path is given up.
  std::chrono::milliseconds connect_timeout{3000};
  std::chrono::milliseconds reconnect_delay{500};  // The longest pause between attempts.
  LogLevel peer_log_level = LogLevel::warning;
  TlsOptions tls;
  Network* network = nullptr;
};

struct PathEvent {
  enum class Kind : std::uint8_t {
    resolved,  // The route and the local device are known.
    connected,
    refused,       // The server said no. The path keeps trying.
    failed,        // An attempt ended before the server answered. The path keeps trying.
    disconnected,  // A connected path was closed by the peer, or given up.
  };
  Kind kind;
  PathInfo path;  // With the reason in last_error.
  int error = 0;  // An errno value.
  std::optional<Refusal> refusal;
};

// Each is optional, and is called from the loop, never from inside a call to the client.
struct ClientEvents {
  // The server has a new session for this client: at first, and after each `session_lost`.
  std::function<void()> connected;
  // The server forgot the session. Its open requests are about to end with ECONNRESET.
  std::function<void()> session_lost;
  // The outage limit has passed. Open requests have just ended with ETIMEDOUT.
  std::function<void()> outage_expired;
  // Once after take_slot() found none.
  std::function<void()> slot_available;
  std::function<void(ConstBytes)> message;
  std::function<void(const PathEvent&)> path;
};

// Zeroed, page-aligned memory that is registered with every path. Copies share it.
class FARBLK_API Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::shared_ptr<BufferState> state) : state_(std::move(state)) {}

  Bytes bytes() const;
  // The key is that of the first connected RDMA path, and holds until that path disconnects.
  BufferDescriptor descriptor() const;

 private:
  std::shared_ptr<BufferState> state_;
};

// The right to one request. Pass it to read, write or release_slot.
struct Slot {
  std::uint32_t index = 0;
  std::uint64_t use = 0;
};

// Receives 0 or an errno value, once, from the loop.
using Completion = std::function<void(int status)>;
// Receives the bytes of a read, which last until it returns. It must not call the client.
using Consumer = std::function<void(ConstBytes bytes)>;

// One session. It connects in the background and keeps its paths up until it is closed.
class FARBLK_API Client {
 public:
  // Throws if an option is missing or invalid.
  Client(Loop& loop, ClientOptions options, ClientEvents events = {});
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  // Drops open requests without calling their completions. Allowed inside any callback.
  ~Client();

  const std::string& session_name() const;
  bool is_connected() const;  // At least one path is up.
  // These three describe the server as of the last `connected` event.
  Limits limits() const;
  const Peer& peer() const;
  ConstBytes private_data() const;

  Buffer allocate(std::size_t size);

  std::optional<Slot> take_slot();
  void release_slot(Slot slot);

  // Each uses up the slot. `header` is copied; `data` must lie within a Buffer and is on loan
  // until `done` runs. Unless the result is 0, `done` never runs: EINVAL (not a slot that is
  // held), EMSGSIZE, EFAULT (not in a Buffer), ECONNRESET (taken before the session was lost),
  // ETIMEDOUT (past the outage limit) or ESHUTDOWN.
  int read(Slot slot, ConstBytes header, Bytes data, Completion done);
  int write(Slot slot, ConstBytes header, ConstBytes data, Completion done);
  // A read for a caller that only copies the data on. If it succeeds, `consume` gets the bytes just
  // before `done` runs: in `room`, or in memory of the link's that is still in the CPU's cache.
  int read(Slot slot, ConstBytes header, Bytes room, Consumer consume, Completion done);
  // For a caller with a deadline of its own: the request that was made in this slot waits no
  // longer. It ends with ETIMEDOUT now or, if it is on a live path, when that path fails.
  void expire(Slot slot);

  // Sends the parts as one message. Returns 0, EMSGSIZE, ENOTCONN, ENOBUFS or EOPNOTSUPP.
  int send(std::span<const ConstBytes> parts);

  void set_tls(TlsOptions tls);  // For the connections that are made from now on.
  std::vector<PathInfo> paths() const;
  std::uint32_t add_path(const std::string& uri);  // Returns its id.
  // These throw for an unknown id.
  void remove_path(std::uint32_t id);
  void disconnect_path(std::uint32_t id);  // It stays down until reconnect_path.
  void reconnect_path(std::uint32_t id);
  void reset_stats(std::uint32_t id);
  // For paths that lead to several servers: leaves the present one, so that the next may get the
  // session. Returns false, and does nothing, if no other is known to answer.
  bool try_another_server();

  Policy policy() const;
  void set_policy(Policy policy);
  // Failed attempts after which a path stays down; -1, the default, for no limit.
  int max_reconnect_attempts() const;
  void set_max_reconnect_attempts(int attempts);

  // Closes every path. Open requests end with ESHUTDOWN.
  void close();

 private:
  std::shared_ptr<ClientSession> session_;
};

}  // namespace farblk
