#pragma once

#include <map>

#include "block/offer.h"
#include "nbd/transmission.h"

namespace farblk::nbd {

using ClientId = std::uint64_t;

// The connections that one loop serves. They keep the group alive until they have ended.
class ConnectionGroup : public std::enable_shared_from_this<ConnectionGroup> {
 public:
  // `ended` is called on the group's loop, after the client's disk was dropped.
  ConnectionGroup(SystemLoop& loop, std::function<void(ClientId)> ended)
      : loop_(loop), ended_(std::move(ended)) {}

  // The only call for other threads.
  void post(std::function<void(ConnectionGroup&)> work);

  // Fills in the disk and the callbacks of `setup`.
  void add(ClientId id, Transmission::Setup setup, const decltype(Offer::open)& open_disk);
  // Does nothing if the connection has ended.
  void tell(ClientId id, void (Transmission::*action)());
  // Notices now, and not some turns later, which connections behind `gate` have hung up.
  void check_for_hang_ups(const Gate* gate);

 private:
  void remove(ClientId id);

  SystemLoop& loop_;
  std::function<void(ClientId)> ended_;
  std::map<ClientId, std::unique_ptr<Transmission>> connections_;
};

}  // namespace farblk::nbd
