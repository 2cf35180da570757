// The client's side of a connected RDMA path. A derived class does the connecting.
#pragma once

#include "protocol/rtrs.h"
#include "transport/rdma/endpoint.h"

namespace farblk::rdma {

class RdmaClientLink : public ClientLink, protected Endpoint::Handler {
 public:
  const LinkInfo& info() const override { return endpoint_.info(); }
  void send_heartbeat() override { endpoint_.send_heartbeat(); }
  bool send_control(ConstBytes message) override { return endpoint_.send_control(message); }
  void close() override { endpoint_.close(); }
  void submit(const LinkRequest& request) override;
  void add_memory(Bytes memory) override;
  void remove_memory(Bytes memory) override;
  std::uint32_t key_of(Bytes memory) const override;

 protected:
  RdmaClientLink(UringLoop& loop, Path::Pointer path, ClientLinkEvents& events);

  Endpoint& endpoint() { return endpoint_; }
  ClientLinkEvents& events() const { return events_; }
  bool is_connected() const { return !slots_.empty(); }
  // Once the path has a device. It can fail, so do it before the server makes a session.
  void register_buffers();
  // Reports the link as connected.
  void start(const rtrs::Acceptance& accepted, rtrs::InfoResponse response);
  void refuse(const Refusal& refusal);

  void on_immediate(QueuePair& from, std::uint32_t value, ConstBytes note) override;
  void on_message(ConstBytes message) override;
  void on_heartbeat_answered() override { events_.on_heartbeat_answered(); }
  void on_failed(const Error& error) override;

 private:
  void add_registration(Bytes memory);
  const ibv_mr* registration_of(ConstBytes memory) const;

  ClientLinkEvents& events_;
  Endpoint endpoint_;
  std::vector<Bytes> unregistered_;
  bool is_registering_ = false;
  rtrs::Acceptance accepted_;
  bool has_checksums_ = false;
  std::vector<rtrs::SlotAddress> slots_;
  std::vector<bool> in_flight_;
};

}  // namespace farblk::rdma
