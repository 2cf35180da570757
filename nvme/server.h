// Serves disks over NVMe/TCP. Connections begin on the server's loop, where the admin queues stay.
// Each I/O queue is handed to a worker.
#pragma once

#include "core/net/uri.h"
#include "nvme/succession.h"

namespace farblk::nvme {

struct ServerOptions {
  std::vector<EventLoop*> workers;  // At least one. They stop before the server is destroyed.
  TlsOptions tls;
  std::size_t max_connections = 4096, max_connections_per_address = 2048;  // To disks.
  std::size_t max_buffered_bytes = std::size_t{1} << 30;
  // For connections that have not been granted yet, and again for discovery controllers. A further
  // one replaces the oldest.
  std::size_t max_handshakes = 256;
  Duration handshake_time = std::chrono::seconds(30);
};

struct ControllerReport {
  std::uint16_t id = 0;
  Peer peer;
  std::string export_name;
  std::size_t queues = 0;
  bool is_writer = false, is_preferred = false, read_only = false;
};

void check_listener(const Uri& uri);  // Throws unless NVMe/TCP can be served there.

// Use it from its loop's thread only.
class Server {
 public:
  Server(EventLoop& loop, Subsystems& subsystems, ServerOptions options);

  // Accepts hosts from a listening socket until the result is destroyed, which must be before the
  // server is. Throws for unusable TLS files.
  [[nodiscard]] std::shared_ptr<void> accept_from(Fd listener, bool requires_tls);
  void adopt_connection(Fd socket, bool requires_tls);
  bool is_listening() const { return listeners_.use_count() > 1; }

  std::vector<ControllerReport> controllers() const;  // Of disks.
  void reload_tls(const TlsOptions& tls);             // Drops the hosts whose key is gone.
  // Closes every connection, which makes the hosts try again. `done` runs from the loop once every
  // disk has been let go of.
  void shutdown(std::function<void()> done);

 private:
  void on_application(std::uint64_t number);
  void make_controller(std::uint64_t number);
  void start_controller(Newcomer& newcomer, std::uint16_t id,
                        const std::shared_ptr<Namespace>& disk);
  void add_io_queue(Newcomer& newcomer);
  Newcomer* waiting(std::uint64_t number) const;
  std::optional<ConnectFailure> limit_reached(const Peer& peer) const;
  std::uint16_t unused_controller_id() const;
  SystemLoop& least_busy_worker(const Controller& controller) const;
  void finish_shutdown();

  SystemLoop& loop_;
  Subsystems& subsystems_;
  ServerOptions options_;
  std::shared_ptr<MemoryPool> pool_ = std::make_shared<MemoryPool>(options_.max_buffered_bytes);
  std::shared_ptr<const TlsCredentials> credentials_;           // Null until a listener needs them.
  std::shared_ptr<void> listeners_ = std::make_shared<char>();  // Each has a copy.
  std::uint64_t newcomers_seen_ = 0;
  std::map<std::uint64_t, std::unique_ptr<Newcomer>> newcomers_;  // Oldest first.
  Controllers controllers_;
  std::list<std::uint16_t> discoverers_;  // Oldest first.
  Succession succession_;
  bool is_shutting_down_ = false;
  std::function<void()> shut_down_;
  Lifeline lifeline_;
};

}  // namespace farblk::nvme
