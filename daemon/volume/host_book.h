// A "host" is a client that keeps no evidence and no copy of its writes, and that comes back from
// an outage looking just like a new client. So its volume remembers it, until it has left in order.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "core/process/state_file.h"
#include "daemon/volume/denial.h"

namespace farblk {

// One attachment of a host in this daemon. A host has one for each of its paths.
struct HostSeat {
  Uuid owner{};
  std::string path;
  bool wants_claim = false;  // It has the claim, or has asked for it.
};
using HostSeats = std::list<HostSeat>;  // Oldest first.

// A value, and a part of the volume's record.
class HostBook {
 public:
  // Why a host may not go on until an operator accepts that.
  enum class Bar : std::uint8_t { none, overtaken, lost_writes };
  struct Host {
    Uuid owner{};
    std::string name, address;
    bool has_written = false;
    bool has_unflushed_writes = false;
    Bar bar = Bar::none;
    std::vector<std::string> paths;  // Those that it has not shut down, whether they are up or not.
    std::uint64_t marks = 0;         // How often note_writes() has been called. It is not stored.
  };

  static HostBook from(const StateRecord& record);  // Throws if it is damaged.
  void store_in(StateRecord& record) const;

  const std::vector<Host>& all() const { return hosts_; }
  const Host* find(const Uuid& owner) const;
  // One that has never written may at least read.
  std::optional<Denial> objection_to_attaching(const Uuid& owner) const;
  std::optional<Denial> objection_to_writing(const Uuid& owner) const;

  // One that is new must have no objection to its writing.
  void enter(const Host& host);
  void remove_path(const Uuid& owner, const std::string& path);
  void forget(const Uuid& owner);
  // Before a write may start. The result is for note_flush(), which a later mark makes void.
  std::uint64_t note_writes(const Uuid& owner);
  void note_flush(const Uuid& owner, std::uint64_t mark);

  void note_clean_disk();
  void note_loss_of_cache();
  void overtake(const Uuid& owner);
  void overtake_absent(const HostSeats& present, const Uuid& newcomer);
  void overtake_writers();
  // Lifts the bars of the hosts with this name, or of all if it is empty. Returns how many it has.
  std::size_t accept(const std::string& name);

 private:
  Host* find_to_change(const Uuid& owner) { return const_cast<Host*>(find(owner)); }

  std::vector<Host> hosts_;  // Oldest first.
};

std::string_view name_of(HostBook::Bar bar);

}  // namespace farblk
