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
  void add_memory(const std::shared_ptr<const Region>& memory) override;
  void remove_memory(Bytes memory) override;
  std::uint32_t key_of(Bytes memory) const override;
  std::unique_ptr<PendingStop> pending_stop(const std::function<void()>& stopped) override;

 protected:
  RdmaClientLink(SystemLoop& loop, ClientLinkEvents& events);

  SystemLoop& loop() const { return loop_; }
  Endpoint& endpoint() { return endpoint_; }
  ClientLinkEvents& events() const { return events_; }
  bool is_connected() const { return is_connected_; }
  // Once the path has a device: registers what add_memory() has brought, and then calls `next`.
  void register_buffers(const std::function<void()>& next);
  const ibv_mr* registration_of(ConstBytes memory) const;  // Or null.
  // From here on, requests can be submitted.
  void adopt_slots(const rtrs::Acceptance& accepted, const rtrs::InfoResponse& response);
  // With all buffers registered.
  void report_connected(const Welcome& welcome);

  virtual void on_response(const LinkResponse& response) { events_.on_response(response); }
  void on_immediate(QueuePair& from, std::uint32_t value, ConstBytes note) override;
  void on_message(ConstBytes message) override;
  void on_heartbeat_answered() override { events_.on_heartbeat_answered(); }
  void on_failed(const Error& error) override;

 private:
  void deregister_removed_buffers();

  SystemLoop& loop_;
  ClientLinkEvents& events_;
  Endpoint endpoint_;
  std::shared_future<void> stopped_;
  std::vector<std::shared_ptr<const Region>> buffers_;
  bool is_connected_ = false;
  rtrs::Acceptance accepted_;
  bool has_checksums_ = false;
  std::vector<rtrs::SlotAddress> slots_;
  std::vector<bool> in_flight_;
};

}  // namespace farblk::rdma
