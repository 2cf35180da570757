// Keeps two hosts from writing to one disk through a mapping's listener.
#pragma once

#include <map>
#include <mutex>

#include "block/gate.h"

namespace farblk::nbd {

// Equal for the connections that count as one writer: those from one address with one identity.
std::string writer_name(const Peer& peer);

// A writer has the disk from its first write until its last connection has gone. Any thread.
class SoleWriter : public std::enable_shared_from_this<SoleWriter> {
 public:
  explicit SoleWriter(std::string mapping_name) : mapping_name_(std::move(mapping_name)) {}

  // On the view's loop. Writes to the result fail with EPERM while another writer has the disk.
  std::shared_ptr<GatedDisk> guard(EventLoop& loop, std::shared_ptr<GatedDisk> view,
                                   const Peer& peer);

 private:
  class Seat;

  void join(const std::string& name);
  std::string claim(const std::string& name);  // Returns who has the disk then.
  void leave(const std::string& name);

  std::string mapping_name_;
  std::mutex mutex_;
  std::map<std::string, std::size_t> connections_;
  std::string holder_;  // Empty for nobody.
};

}  // namespace farblk::nbd
