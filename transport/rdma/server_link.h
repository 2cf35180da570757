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

class RdmaServerLink final : public ServerLink, private Endpoint::Handler {
 public:
  RdmaServerLink(UringLoop& loop, Path::Pointer path, LinkInfo info, const Welcome& welcome,
                 bool is_farblk, ServerLinkEvents& events);

  Endpoint& endpoint() { return endpoint_; }
  // Registers fresh slots and posts the receives. Throws.
  BufferDescriptor open_slots(const MemoryBudget& budget);

  const LinkInfo& info() const override { return endpoint_.info(); }
  void send_heartbeat() override { endpoint_.send_heartbeat(); }
  bool send_control(ConstBytes message) override { return endpoint_.send_control(message); }
  void close() override { endpoint_.close(); }
  void respond(const LinkResponse& response) override;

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
  void on_failed(const Error& error) override { events_.on_failed(error); }

  ServerLinkEvents& events_;
  rtrs::Geometry geometry_;
  bool is_farblk_;
  bool has_checksums_;
  std::optional<Region> slots_;  // Outlives the path, since storage may still be using it.
  std::uint32_t slots_key_ = 0;
  std::vector<OpenRequest> requests_;
  Endpoint endpoint_;
};

}  // namespace farblk::rdma
