// A client's slots and requests over all its paths: dispatch, fencing, failover and outages.
#pragma once

#include <deque>
#include <list>

#include "core/memory.h"
#include "transport/fences.h"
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
  void set_tls(TlsOptions tls) { options_.tls = std::move(tls); }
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
  void on_accepted_by_kernel(const ClientPath& path) {
    fences_.on_accepted_by_kernel(path.incarnation());
  }
  void on_path_up(ClientPath& path, const Welcome& welcome);
  void on_path_down(ClientPath& path, ClientLink& closed);
  void on_response(ClientPath& path, const LinkResponse& response);
  void on_control(ClientPath& path, ConstBytes bytes);
  void report(PathEvent event);

  // For its fences.
  ClientPath* choose_path() { return chooser_.choose(paths_, server_.limits.queue_depth); }
  void send_on_every_path(ConstBytes control);
  void time_out_overdue(const Fence& fence);
  void send_again(List<Strandable>& requests);

 private:
  // Linked while it waits: for a path, or in a Fence.
  struct SlotState : Strandable {
    enum class Stage : std::uint8_t { free, held, submitted };
    Stage stage = Stage::free;
    std::uint64_t use = 0;
    LinkRequest request;
    std::vector<std::byte> header;
    Completion done;
    Consumer consume;
    ClientPath* path = nullptr;  // While in flight.
    std::optional<TimePoint> first_stranded;
    bool is_overdue = false;  // It gets no other path.
  };

  SlotState* held_slot(Slot slot);
  void free_slot(SlotState& slot);
  bool dispatch(SlotState& slot);
  void dispatch_waiting();
  void fail(SlotState& slot, int error);
  void time_out(SlotState& slot);
  void fail_all(int error);
  void adopt_server(const Welcome& welcome, const Peer& peer);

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
  Fences fences_{*this};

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
