#include "transport/rdma/queue_pair.h"

#include <arpa/inet.h>

#include <algorithm>

namespace farblk::rdma {

QueuePair::QueuePair(const Device& device, ibv_pd* domain, ibv_comp_channel* channel,
                     rdma_cm_id* id, QueueSizes sizes)
    : domain_(domain), sizes_(sizes) {
  const ibv_device_attr& limits = device.attributes();
  // Adapters state their limit for the smallest work requests, and ours are larger.
  const auto most = static_cast<std::uint32_t>(std::min(limits.max_qp_wr / 4, limits.max_cqe / 2));
  sizes_.sends = std::min(sizes.sends, most);
  sizes_.receives = std::min(sizes.receives, most);

  static std::atomic<unsigned> made_so_far;  // Spreads the interrupts.
  const auto vectors = static_cast<unsigned>(std::max(domain->context->num_comp_vectors, 1));
  completions_.reset(
      made(ibv_create_cq(domain->context, static_cast<int>(sizes_.sends + sizes_.receives), this,
                         channel, static_cast<int>(made_so_far++ % vectors)),
           "cannot create an RDMA completion queue"));
  create(id);
}

QueuePair::~QueuePair() { ibv_ack_cq_events(completions_.get(), unacknowledged_events_); }

void QueuePair::create(rdma_cm_id* id) {
  // Enough for the whole of a block read's request. No call tells what an adapter allows.
  for (const std::uint32_t inline_size : {64U, 0U}) {
    ibv_qp_init_attr attributes{.qp_context = this,
                                .send_cq = completions_.get(),
                                .recv_cq = completions_.get(),
                                .cap = {.max_send_wr = sizes_.sends,
                                        .max_recv_wr = sizes_.receives,
                                        .max_send_sge = 2,
                                        .max_recv_sge = 1,
                                        .max_inline_data = inline_size},
                                .qp_type = IBV_QPT_RC};
    if (id == nullptr) {
      pair_.reset(ibv_create_qp(domain_, &attributes));
    } else if (rdma_create_qp(id, domain_, &attributes) == 0) {
      pair_.reset(id->qp);
    }
    inline_size_ = inline_size;
    if (pair_) return;
  }
  throw verbs_error(errno, "cannot create an RDMA queue pair");
}

std::uint32_t QueuePair::query_mtu() const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  if (const int code = ibv_query_qp(get(), &attributes, IBV_QP_PATH_MTU, &initial)) {
    throw verbs_error(code, "cannot query an RDMA queue pair");
  }
  return bytes_of_mtu(attributes.path_mtu);
}

void QueuePair::start_receiving(std::size_t size) {
  if (size > 0) receive_buffers_.emplace(domain_, sizes_.receives, size);
  receives_due_ = sizes_.receives;
  post_receives();
}

void QueuePair::shorten_retry_pause() {
  ibv_qp_attr attributes{.qp_state = IBV_QPS_RTS, .min_rnr_timer = kShortRetryPause};
  ibv_modify_qp(get(), &attributes, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER);
}

void QueuePair::stop() {
  // The error state only begins to flush the queues; a reset waits for the work in hand.
  for (const ibv_qp_state state : {IBV_QPS_ERR, IBV_QPS_RESET}) {
    ibv_qp_attr attributes{.qp_state = state};
    if (ibv_modify_qp(get(), &attributes, IBV_QP_STATE) != 0 && state == IBV_QPS_RESET) {
      pair_.reset();
    }
  }
}

std::uint64_t QueuePair::send(const Send& work) {
  waiting_.push_back(work);
  return posted_ + waiting_.size();
}

bool QueuePair::write_with_last_immediate(const Send& write) {
  if (waiting_.empty()) return false;
  Send& last = waiting_.back();
  if (last.opcode != IBV_WR_RDMA_WRITE_WITH_IMM || last.piece_count != 0) return false;
  last.remote_address = write.remote_address;
  last.remote_key = write.remote_key;
  last.pieces = write.pieces;
  last.piece_count = write.piece_count;
  return true;
}

void QueuePair::post_receives() {
  constexpr std::size_t kBatch = 32;
  std::array<ibv_recv_wr, kBatch> requests;
  std::array<ibv_sge, kBatch> pieces;
  while (receives_posted_ < receives_due_) {
    const std::size_t count = std::min(receives_due_ - receives_posted_, kBatch);
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t index = receives_posted_++ % sizes_.receives;
      requests[i] = {.wr_id = index, .next = i + 1 < count ? &requests[i + 1] : nullptr};
      if (!receive_buffers_) continue;
      pieces[i] = receive_buffers_->piece(index, (*receive_buffers_)[index].size());
      requests[i].sg_list = &pieces[i];
      requests[i].num_sge = 1;
    }
    ibv_recv_wr* rejected = nullptr;
    if (const int code = ibv_post_recv(get(), requests.data(), &rejected)) {
      throw Error(code, "cannot post an RDMA receive");
    }
  }
}

ibv_send_wr QueuePair::work_request(Send& work) {
  ibv_send_wr request{.wr_id = ++posted_,
                      .sg_list = work.pieces.data(),
                      .num_sge = work.piece_count,
                      .opcode = work.opcode};
  if (work.opcode == IBV_WR_SEND_WITH_INV) {
    request.invalidate_rkey = work.remote_key;
  } else {
    request.imm_data = htonl(work.immediate);
    request.wr.rdma = {work.remote_address, work.remote_key};
  }
  const std::uint32_t size = work.pieces[0].length + work.pieces[1].length;
  if (size > 0 && size <= inline_size_) request.send_flags |= IBV_SEND_INLINE;
  // A completion frees the room of all that went before, so few are needed.
  if (work.signal || posted_ - signalled_ >= sizes_.sends / 4) {
    request.send_flags |= IBV_SEND_SIGNALED;
    signalled_ = posted_;
  }
  return request;
}

std::size_t QueuePair::flush() {
  const std::size_t count = std::min(waiting_.size(), sizes_.sends - (posted_ - completed_));
  if (waiting_.size() - count > sizes_.backlog) throw breach("it asks, but takes no answers");
  if (count == 0) return 0;
  if (chain_.size() < count) chain_.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    chain_[i] = work_request(waiting_[i]);
    if (i > 0) chain_[i - 1].next = &chain_[i];
  }
  ibv_send_wr* rejected = nullptr;
  if (const int code = ibv_post_send(get(), chain_.data(), &rejected)) {
    throw Error(code, "cannot post an RDMA send");
  }
  waiting_.erase(waiting_.begin(), waiting_.begin() + static_cast<std::ptrdiff_t>(count));
  return count;
}

void QueuePair::request_event() {
  if (const int code = ibv_req_notify_cq(completions_.get(), 0)) {
    throw Error(code, "cannot wait for RDMA completions");
  }
}

void QueuePair::count_event() {
  constexpr unsigned kBatch = 1024;  // Acknowledging takes a lock.
  if (++unacknowledged_events_ < kBatch) return;
  ibv_ack_cq_events(completions_.get(), unacknowledged_events_);
  unacknowledged_events_ = 0;
}

std::span<ibv_wc> QueuePair::poll(std::span<ibv_wc> room) {
  const int count = ibv_poll_cq(completions_.get(), static_cast<int>(room.size()), room.data());
  if (count < 0) throw Error(EIO, "cannot read RDMA completions");
  return room.first(count);
}

ConstBytes QueuePair::on_received(const ibv_wc& completion) {
  ++receives_due_;
  // For a write with an immediate value, the length is that of what was written elsewhere.
  if (!receive_buffers_ || completion.opcode != IBV_WC_RECV) return {};
  return (*receive_buffers_)[completion.wr_id].first(completion.byte_len);
}

}  // namespace farblk::rdma
