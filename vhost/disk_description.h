#pragma once

#include <string>

#include "core/geometry.h"
#include "vhost/wire.h"

namespace farblk::vhost {

// What a guest is told about its disk. qemu asks only once, so that apart from the size, a restart
// or an upgrade of ours must give the same answers.
struct DiskDescription {
  Geometry geometry;
  std::string serial;

  std::uint64_t features() const;
  virtio_blk_config config() const;
};

// The name itself if it fits into a serial number. Otherwise its beginning and a hash of it.
std::string serial_for(const std::string& name);

}  // namespace farblk::vhost
