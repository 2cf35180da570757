// The server's side of an RDMA path, from the moment that it is accepted.
#pragma once

#include "protocol/rtrs.h"
#include "transport/rdma/endpoint.h"

namespace farblk::rdma {

struct MemoryBudget {
  RegisteredBytes in_use;
  std::uint64_t limit = 0;

  static MemoryBudget of(const ListenParameters& parameters);
};

// Throws if the limits are beyond RTRS, or if not even one path could register its slots.
void check_can_serve(const ServerOptions& options);

// What a path's slots are made from.
struct SlotPlan {
  SlotPlan(const Welcome& welcome, bool is_farblk, MemoryBudget memory);
  // Registers fresh slots and posts the receives. For a build step.
  BufferDescriptor open_slots(Path& path) const;

  rtrs::Geometry geometry;
  bool is_for_farblk, has_checksums;
  MemoryBudget budget;
};

class RdmaServerLink final : public ServerLink, private Endpoint::Handler {
 public:
  // Tells the client that its path could not be built.
  using Refuse = std::function<void(Path::Pointer, const Refusal&)>;
  RdmaServerLink(SystemLoop& loop, Path::Pointer path, LinkInfo info, SlotPlan plan, Refuse refuse,
                 ServerLinkEvents& events, Chore steps);

  Endpoint& endpoint() { return endpoint_; }
  void leave_invalidation_to_client() { invalidates_ = false; }
  void adopt_slots();  // Once they are open.

  const LinkInfo& info() const override { return endpoint_.info(); }
  void send_heartbeat() override { endpoint_.send_heartbeat(); }
  bool send_control(ConstBytes message) override { return endpoint_.send_control(message); }
  void close() override { endpoint_.close(); }
  void respond(const LinkResponse& response) override;
  bool is_preparing() const override { return endpoint_.is_building(); }

 private:
  struct OpenRequest {
    QueuePair* connection = nullptr;  // Null while the slot is free.
    BufferDescriptor target;
    bool invalidate_target = false;
  };

  Bytes data_of(std::uint32_t slot, std::size_t size) const;
  Send checksum_note(const LinkResponse& response, std::uint32_t immediate);

  void on_immediate(QueuePair& from, std::uint32_t value, ConstBytes note) override;
  void on_message(ConstBytes message) override;
  void on_heartbeat_answered() override { events_.on_heartbeat_answered(); }
  void on_build_failed(const Error& error) override;
  void on_failed(const Error& error) override { events_.on_failed(error); }

  ServerLinkEvents& events_;
  SlotPlan plan_;
  Refuse refuse_;
  bool invalidates_ = true;
  std::shared_ptr<const Region> slots_;  // Outlives the path, since storage may still be using it.
  std::uint32_t slots_key_ = 0;
  std::vector<OpenRequest> requests_;
  Endpoint endpoint_;
};

}  // namespace farblk::rdma
