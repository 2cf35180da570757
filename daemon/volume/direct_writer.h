// The NBD connections of one client to one volume, which count together as one writer. They claim
// the disk at their first write and let go when the last of them leaves.
#pragma once

#include "daemon/exports/export.h"

namespace farblk {

class DirectWriter : public std::enable_shared_from_this<DirectWriter> {
 public:
  DirectWriter(std::shared_ptr<Volume> volume, bool shared);

  // On the connection's loop. Writes fail with EPERM while another writer holds the disk, and for
  // good on every connection that was open when an operator released the claim.
  std::shared_ptr<GatedDisk> open(EventLoop& loop, std::shared_ptr<const Export> offer, Peer peer);

 private:
  struct Connection;
  // How the control thread refers to a connection.
  struct Seat {
    EventLoop& loop;
    Peer peer;
    GatedDisk* disk = nullptr;  // Only for `loop`. Null once the connection has gone.
    bool evicted = false;       // Only for the control thread.
  };
  using SeatRef = std::shared_ptr<Seat>;
  enum class State : std::uint8_t { unclaimed, claiming, claimed, evicting };

  void tell(void (DirectWriter::*event)(const SeatRef&), const SeatRef& seat);  // Any thread.
  // The rest run on the claims' loop.
  void join(const SeatRef& seat) { seats_.push_back(seat); }
  void ask(const SeatRef& seat);
  void claim();
  void on_claimed(const ClaimResult& result);
  void answer_all(int error);
  void evict();
  void leave(const SeatRef& seat);
  void let_go();

  EventLoop& control() { return volume_->claims().loop(); }

  std::shared_ptr<Volume> volume_;
  bool shared_;
  Uuid owner_;
  State state_ = State::unclaimed;
  bool has_waited_ = false;
  std::uint64_t ticket_ = 0;
  std::vector<SeatRef> seats_, asking_;
  Gate::Hold eviction_;
};

}  // namespace farblk
