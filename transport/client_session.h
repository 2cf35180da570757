// A client's slots and requests over all its paths: dispatch, fencing, failover and outages.
#pragma once

#include <deque>
#include <list>

#include "core/memory.h"
#include "transport/kernel_probe.h"
#include "transport/path_choice.h"

namespace farblk {

class ClientSession {
 public:
  ClientSession(EventLoop& loop, ClientOptions options, ClientEvents events);

  // For Client, which documents them.
  std::optional<Slot> take_slot();
  void release_slot(Slot slot);
  int submit(Slot slot, Direction direction, ConstBytes header, Bytes data, Completion done,
             Consumer consume = {});
  void expire(Slot slot);
  int send(std::span<const ConstBytes> parts);
  std::uint32_t add_path(const std::string& uri);
  void remove_path(std::uint32_t id);
  ClientPath& path(std::uint32_t id);
  bool try_another_server();
  std::vector<PathInfo> path_infos() const;
  void close();
  void silence() { silenced_ = true; }  // The application is gone.

  void add_memory(const std::shared_ptr<const Region>& region);
  // Keeps the region until no request uses it.
  void retire_memory(std::shared_ptr<const Region> region);
  std::uint32_t key_of(Bytes memory) const;

  bool is_connected() const { return paths_up_ > 0; }
  const std::string& name() const { return options_.session_name; }
  const Welcome& server() const { return server_; }
  const Peer& peer() const { return peer_; }
  PathChooser& chooser() { return chooser_; }
  int max_reconnect_attempts() const { return max_reconnect_attempts_; }
  void set_max_reconnect_attempts(int attempts) { max_reconnect_attempts_ = attempts; }

  // For its paths.
  EventLoop& loop() const { return loop_; }
  Network& network() const { return *options_.network; }
  const ClientOptions& options() const { return options_; }
  const std::vector<std::shared_ptr<const Region>>& memory() const { return memory_; }
  DialParameters dial_parameters(const Incarnation& incarnation, std::size_t first_address) const;
  std::optional<Refusal> objection_to(const Welcome& welcome) const;
  void on_accepted_by_kernel(const ClientPath& path);
  void on_path_up(ClientPath& path, const Welcome& welcome);
  void on_path_down(ClientPath& path, ClientLink& closed);
  void on_response(ClientPath& path, const LinkResponse& response);
  void on_control(ClientPath& path, ConstBytes bytes);
  void report(PathEvent event);

 private:
  struct Fence;

  // Linked while it waits: for a path, or in a Fence.
  struct SlotState : ListNode {
    enum class Stage : std::uint8_t { free, held, submitted };
    Stage stage = Stage::free;
    std::uint64_t use = 0;
    LinkRequest request;
    std::vector<std::byte> header;
    Completion done;
    Consumer consume;
    ClientPath* path = nullptr;  // While in flight.
    Fence* fence = nullptr;      // While it is stranded.
    std::optional<TimePoint> first_stranded;
    bool is_overdue = false;  // It gets no other path.
  };

  // A failed connection whose requests the server may still carry out.
  struct Fence {
    Incarnation incarnation;
    Uuid instance{};  // Of the server that had the connection, and so owes the fence.
    List<SlotState> stranded;
    // They were failed instead of kept, so the application may write to the same places again.
    bool abandoned = false;
    bool is_confirmed = false;  // By the server.
    // While our own adapter may still use their buffers, they are neither sent again nor failed.
    std::unique_ptr<PendingStop> stop;
    std::shared_ptr<KernelProbe> probe;
    int ticks_since_probe = 0;
  };

  SlotState* held_slot(Slot slot);
  void free_slot(SlotState& slot);
  bool dispatch(SlotState& slot);
  void dispatch_waiting();
  void fail(SlotState& slot, int error);
  void time_out(SlotState& slot);
  void fail_all(int error);
  void adopt_server(const Welcome& welcome, const Peer& peer);
  void switch_fences_to(const Uuid& instance);
  void pursue(Fence& fence);
  void probe_kernel(Fence& fence);
  void drop_probe(Fence& fence);
  void on_fenced(const Incarnation& incarnation);
  void on_stopped(Fence& fence);
  void lift(Fence& fence);
  void start_outage();
  void on_outage_expired();
  Duration tick_period() const { return Duration(options_.path_timeout) / kTicksPerTimeout; }
  void tick();
  void tick_soon();
  void free_retired_memory();
  // Calls the application at the end of the turn, when our own state is consistent.
  void notify(std::function<void()> call);
  void notify(std::function<void()> ClientEvents::* event);
  void deliver_notices();

  EventLoop& loop_;
  ClientOptions options_;
  ClientEvents events_;
  Uuid id_;
  bool closed_ = false, silenced_ = false;
  int max_reconnect_attempts_ = -1;

  Welcome server_;
  Peer peer_;
  std::uint64_t server_sessions_ = 0;  // How many the server has made for us.
  bool announced_ = false;             // The application knows of the current one.

  std::vector<std::shared_ptr<const Region>> memory_, retired_memory_;

  std::vector<SlotState> slots_;
  std::vector<std::uint32_t> free_slots_;  // A stack: a light load stays in few, warm slots.
  std::uint64_t last_use_ = 0;
  std::uint64_t last_lost_use_ = 0;  // Slots up to this use went with a lost session.
  bool slot_wanted_ = false;
  List<SlotState> waiting_;
  std::list<Fence> fences_;  // Those that the current server owes.
  // Those of other servers. A Welcome may be older than one that came before it, so hearing from
  // one server is no proof that another has gone.
  std::list<Fence> dormant_fences_;

  std::vector<std::unique_ptr<ClientPath>> paths_;
  std::uint32_t last_path_id_ = 0;
  std::size_t paths_up_ = 0;
  PathChooser chooser_;

  bool outage_expired_ = false;
  bool dozing_ = true;
  std::uint64_t use_at_last_tick_ = 0;
  Timer outage_, tick_;
  std::vector<std::function<void()>> notices_;
  Task deliver_notices_, announce_slot_;
};

}  // namespace farblk
