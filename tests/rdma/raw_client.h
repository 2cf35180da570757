// A client that passes for a kernel's, and sends whatever a test tells it to.
#pragma once

#include <deque>

#include "protocol/rtrs.h"
#include "transport/rdma/endpoint.h"

namespace farblk::rdma {

class RawClient final : private Endpoint::Handler {
 public:
  RawClient(SystemLoop& loop, const Uri& server);

  // Opens one more connection, and says whether the server accepted it.
  bool connect(ConstBytes private_data);
  bool connect(std::uint16_t connection, std::uint16_t connections = kClientConnections);
  // Both connections and the handshake. Throws if the server does not play along.
  void join(bool receive_responses = true);

  // Queues `work` on a connection, with `bytes` as its data.
  void send(std::size_t connection, Send work, ConstBytes bytes = {});
  void overwrite(std::uint32_t slot, std::size_t offset, ConstBytes bytes);
  // A write carries data(), and a read fills it.
  void request(std::uint32_t slot, bool is_read, ConstBytes header, std::uint32_t size);
  Bytes data() const { return memory_->bytes().first(kDataRoom); }

  std::optional<int> next_status();  // Nothing if the server hangs up first.
  bool is_dropped();                 // Waits for that.
  bool is_open() const { return endpoint_.is_open(); }

  std::optional<Refusal> refusal;
  rtrs::Acceptance accepted;
  std::vector<rtrs::SlotAddress> slots;

 private:
  static constexpr std::size_t kDataRoom = 8192;

  bool wait_for(const std::function<bool()>& condition);
  void on_cm_event(const CmEvent& event) override;
  void on_message(ConstBytes message) override;
  void on_immediate(QueuePair& from, std::uint32_t value, ConstBytes note) override;
  void on_failed(const Error& /*error*/) override {}

  SystemLoop& loop_;
  SocketAddress server_;
  Hello hello_;
  std::shared_ptr<const Region> memory_ =
      std::make_shared<Region>(1 << 20);  // data(), then what is being sent.
  std::size_t used_ = kDataRoom;
  ConstBytes private_data_;
  std::size_t established_ = 0;
  std::deque<int> statuses_;
  Endpoint endpoint_;
};

}  // namespace farblk::rdma
