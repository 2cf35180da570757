// The fences of a client's session. A request that a failed path left stranded waits for one, or
// its old copy could land on top of a newer write.
#pragma once

#include <algorithm>
#include <list>

#include "core/list.h"
#include "transport/kernel_probe.h"

namespace farblk {

class ClientSession;
struct Fence;

// A request, as far as a fence knows it. It is linked while it waits.
struct Strandable : ListNode {
  Fence* fence = nullptr;  // While it is stranded.
};

// A failed connection whose requests the server may still carry out.
struct Fence {
  Incarnation incarnation;
  Uuid instance{};  // Of the server's session that had the connection, and so owes the fence.
  List<Strandable> stranded;
  // They were failed instead of kept, so the application may write to the same places again.
  bool abandoned = false;
  bool is_confirmed = false;  // By the server.
  // While our own adapter may still use their buffers, they are neither sent again nor failed.
  std::unique_ptr<PendingStop> stop;
  std::shared_ptr<KernelProbe> probe;
  int ticks_since_probe = 0;
};

class Fences {
 public:
  explicit Fences(ClientSession& session) : session_(session) {}

  // These two are about the fences that the present server owes.
  bool empty() const { return owed_.empty(); }
  bool has_abandoned() const { return std::ranges::any_of(owed_, &Fence::abandoned); }

  Fence& add(const Incarnation& failed, ClientLink& closed);
  void pursue(Fence& fence);  // Asks the server for it.
  void pursue_all();
  void confirm(const Incarnation& incarnation);

  void switch_to(const Uuid& instance);
  void on_path_up(const Incarnation& path);
  void on_accepted_by_kernel(const Incarnation& path);
  void abandon_all(const std::function<void()>& fail_requests);
  void drop_probes();

 private:
  void probe_kernel(Fence& fence);
  void drop_probe(Fence& fence);
  void lift(Fence& fence);

  ClientSession& session_;
  std::list<Fence> owed_;
  // Those of other servers. A Welcome may be older than one that came before it, so hearing from
  // one server is no proof that another has gone.
  std::list<Fence> dormant_;
};

}  // namespace farblk
