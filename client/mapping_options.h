#pragma once

#include "farblk/client.h"
#include "protocol/block_access.h"

namespace farblk {

struct MappingOptions {
  std::string name;
  std::string export_name;
  AccessMode mode = AccessMode::read_write;
  std::string nbd_uri, device;  // One of them.
  bool wait = false;            // For a server that cannot be reached at first.
  ClientOptions session;
  std::uint16_t destination_port = 1234;  // For paths that are added in the kernel's form.
};

}  // namespace farblk
