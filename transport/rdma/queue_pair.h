// One reliable connection, with its completion queue and the batching of its work requests.
#pragma once

#include <rdma/rdma_cma.h>

#include <array>
#include <optional>
#include <vector>

#include "transport/rdma/device.h"

namespace farblk::rdma {

inline constexpr std::uint8_t kShortRetryPause = 12;  // The code for 0.64 ms.

struct Send {
  ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  std::uint32_t immediate = 0;  // In host byte order.
  std::uint64_t remote_address = 0;
  std::uint32_t remote_key = 0;  // To write with, or to invalidate.
  std::array<ibv_sge, 2> pieces{};
  int piece_count = 0;
  bool signal = false;

  // Some adapters read a length of 0 as 2 GiB, so an empty piece is left out.
  Send& add(const ibv_sge& piece) {
    if (piece.length > 0) pieces[piece_count++] = piece;
    return *this;
  }
};

// Wishes, which the adapter's limits may lower. That only costs speed: sends wait in the backlog,
// and the peer's adapter tries again when it finds no receive.
struct QueueSizes {
  std::uint32_t sends = 0;
  std::uint32_t receives = 0;
  std::uint32_t backlog = 0;  // More waiting sends than this mean that the peer takes none.
};

class QueuePair {
 public:
  // With an `id`, the connection manager moves it through its states; without, the caller does.
  QueuePair(const Device& device, ibv_pd* domain, ibv_comp_channel* channel, rdma_cm_id* id,
            QueueSizes sizes);

  ibv_qp* get() const { return pair_.get(); }
  std::uint32_t query_mtu() const;  // In bytes, once connected.
  // Posts all receives, each with a buffer of `size` bytes unless that is 0.
  void start_receiving(std::size_t size);
  // Once connected. The default pause after finding no receive is two thirds of a second.
  void shorten_retry_pause();
  // When it returns, the adapter has let go of all memory.
  void stop();

  // Queues it for flush(), and returns its number. Its pieces are on loan until the peer answers,
  // or until completed() reaches that number.
  std::uint64_t send(const Send& work);
  // If the last send in the queue is a bare immediate value, makes it carry `write`, which then
  // needs no work request of its own. The peer gets the value once the data has landed.
  bool write_with_last_immediate(const Send& write);
  std::uint64_t completed() const { return completed_; }
  void post_receives();
  // Posts as many sends as there is room for with one doorbell, and returns how many.
  std::size_t flush();

  void request_event();
  void count_event();
  std::span<ibv_wc> poll(std::span<ibv_wc> room);
  void on_sent(const ibv_wc& completion) { completed_ = completion.wr_id; }
  // What the completion brought, valid until post_receives().
  ConstBytes on_received(const ibv_wc& completion);

  bool is_polled = false, is_to_flush = false;  // For Endpoint's lists.

  ~QueuePair();

 private:
  void create(rdma_cm_id* id);
  ibv_send_wr work_request(Send& work);

  ibv_pd* domain_;
  QueueSizes sizes_;
  std::uint32_t inline_size_ = 0;
  std::optional<BufferArray> receive_buffers_;
  Owned<ibv_cq, ibv_destroy_cq> completions_;
  Owned<ibv_qp, ibv_destroy_qp> pair_;
  unsigned unacknowledged_events_ = 0;

  std::vector<Send> waiting_;
  std::vector<ibv_send_wr> chain_;
  std::uint64_t posted_ = 0, signalled_ = 0, completed_ = 0;
  std::uint64_t receives_posted_ = 0, receives_due_ = 0;
};

}  // namespace farblk::rdma
