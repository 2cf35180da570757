// A session with a block server as the program sees it: it follows the attempts of its paths, and
// knows when the server is out of reach.
#pragma once

#include <map>

#include "client/remote/block_client.h"
#include "core/loop/offload.h"

namespace farblk {

class Uplink {
 public:
  // Called from the loop after each event of a path, and after each change to them. Destroying it
  // ends the calls.
  struct Watcher : ListNode {
    std::function<void()> changed;
  };

  // Throws like Client.
  Uplink(EventLoop& loop, ClientOptions options,
         std::size_t arena_size = BlockClient::kDefaultArenaSize);
  ~Uplink();

  BlockClient& block_client() { return client_; }
  Client& session() { return client_.session(); }

  const TlsOptions& tls() const { return tls_; }  // With the keys as they were last read.
  void watch(Watcher& watcher) { watchers_.push_back(watcher); }
  // The transport logs what happens to a path once it has been up. This has the rest logged. It
  // comes late, so that a failed start gives a single message.
  void start_logging();
  // If the latest attempt of every path has failed: why.
  std::optional<Error> unreachable(std::string_view action);

  // `done` gets null once the path is up or a spare, or why its attempt failed. A new path is then
  // removed.
  void add_path(const std::string& uri, Done done);
  void reconnect_path(std::uint32_t id, Done done);
  void disconnect_path(std::uint32_t id);
  void remove_path(std::uint32_t id);
  // Keeps a path down for that reason, until admit_path() or an operator's reconnect_path().
  void refuse_path(std::uint32_t id, const Error& why);
  void admit_path(std::uint32_t id);
  const Error* refusal_of(std::uint32_t id) const;  // Or null.
  bool is_spare(std::uint32_t id) const;    // It reaches another server than the one in use.
  bool has_failed(std::uint32_t id) const;  // In its latest attempt.
  void set_policy(Policy policy);
  std::vector<std::string> wanted_paths();  // All but those that were disconnected on request.

 private:
  struct PathState {
    std::optional<Error> failure;  // Of the latest attempt.
    std::string logged;            // The last complaint, which is not repeated.
    bool was_up = false, is_held_down = false, is_refused = false;
    int times_elsewhere = 0;  // Attempts in a row. One alone is usual while a session begins.
    Done waiting;
  };

  const PathState* state_of(std::uint32_t id) const;  // Or null.
  void add_path_now(const std::string& uri, Done done);
  void on_path(const PathEvent& event);
  void tell_watchers();
  void log_first_success(const PathInfo& path);
  void log_first_failure(PathState& state);
  void cancel_wait(std::uint32_t id);

  TlsOptions tls_;
  Offloader key_reader_;
  bool logging_ = false;
  std::map<std::uint32_t, PathState> paths_;
  List<Watcher> watchers_;
  Task tell_watchers_;
  BlockClient client_;
};

// Made from the hostname, and such that a Linux server accepts it. The same for the same owner.
std::string default_session_name(std::string_view purpose, const Uuid& owner);

}  // namespace farblk
