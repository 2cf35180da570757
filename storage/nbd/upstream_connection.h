// One connection to an NBD server, on libnbd.
#pragma once

#include <libnbd.h>

#include <memory>
#include <stop_token>
#include <string>

#include "block/disk.h"

namespace farblk {

class UpstreamConnection {
 public:
  using Handle = std::unique_ptr<nbd_handle, decltype(&nbd_close)>;

  // Blocks for a few seconds at most. Throws.
  explicit UpstreamConnection(const std::string& uri, const std::stop_token& stop = {});
  UpstreamConnection(const UpstreamConnection&) = delete;
  UpstreamConnection& operator=(const UpstreamConnection&) = delete;
  ~UpstreamConnection();

  // Throws like the constructor, but only asks about the export: a server may exit once a client
  // that has opened it leaves.
  static void probe(const std::string& uri);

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
  void read_abilities();
  Start start_zero(const Io& io, std::uint64_t progress, nbd_completion_callback completion);

  Handle handle_;
  Geometry geometry_;
  std::uint64_t max_transfer_ = kUsualMaxTransfer;
};

}  // namespace farblk
