// One connection to an NBD server, on libnbd.
#pragma once

#include <libnbd.h>

#include <memory>
#include <stop_token>
#include <string>

#include "core/disk.h"

namespace farblk {

class UpstreamConnection {
 public:
  // Blocks for a few seconds at most. Throws.
  explicit UpstreamConnection(const std::string& uri, const std::stop_token& stop = {});

  nbd_handle* handle() const { return handle_.get(); }
  const Geometry& geometry() const { return geometry_; }
  bool is_lost() const;

  struct Start {
    enum class Outcome : std::uint8_t { sent, finished };
    Outcome outcome = Outcome::sent;
    std::uint64_t length = 0;  // How much of the request this command covers.
    int error = 0;             // If it has finished without the server.
  };
  // Sends the next command for `io`, of which `progress` bytes are done. An extents request is
  // filled in from `extents`. libnbd keeps the callbacks, which must not call it.
  Start start(Io& io, std::uint64_t progress, nbd_extent_callback extents,
              nbd_completion_callback completion);

 private:
  void wait_until_ready(const std::string& uri, const std::stop_token& stop);
  void read_abilities();
  Start start_zero(const Io& io, std::uint64_t progress, nbd_completion_callback completion);

  std::unique_ptr<nbd_handle, decltype(&nbd_close)> handle_;
  Geometry geometry_;
  std::uint64_t max_transfer_ = kMaxTransfer;
};

}  // namespace farblk
