#pragma once

#include <deque>
#include <memory>

#include "client/bench/load_generator.h"
#include "client/remote/remote_volume.h"
#include "core/loop/system_loop.h"
#include "core/net/uri.h"

namespace farblk::cli {

// Nothing unless it is the address of an NBD server or an NVMe target. Throws if it is no address.
std::optional<Uri> as_foreign_server(const std::string& path);

// The disk under test, opened once per session: on a block server, on any NBD server or NVMe/TCP
// target, or on any vhost-user-blk back-end.
class BenchTarget {
 public:
  // Runs the loop until all are open. Throws, also if `interrupted` turns true.
  BenchTarget(SystemLoop& loop, const std::string& export_name, const ClientOptions& options,
              const Load& load, std::size_t sessions, const bool& interrupted);
  BenchTarget(SystemLoop& loop, const std::string& vhost_socket, const Load& load);

  std::vector<Disk*> disks() const;
  // With nothing in flight: flushes, and frees the export for the next writer. Throws.
  void close();

 private:
  struct Session {
    std::unique_ptr<RemoteVolume> volume;
    std::shared_ptr<Disk> disk;
  };

  void start_session(const std::string& export_name, ClientOptions options, const Load& load);

  SystemLoop& loop_;
  std::size_t closed_ = 0;
  int close_error_ = 0;
  std::deque<Session> sessions_;
  std::vector<std::unique_ptr<Disk>> other_disks_;
};

}  // namespace farblk::cli
