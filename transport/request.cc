#include <deque>
#include <mutex>

#include "core/system.h"
#include "transport/request_state.h"
#include "transport/server_session.h"

namespace farblk {
namespace {

struct SpareRequests {
  std::mutex mutex;
  std::deque<RequestState> all;
  List<RequestState> states;
};

SpareRequests& spare_requests() {
  static auto* const spares = new SpareRequests;
  return *spares;
}

void complete_request(RequestState& state, int status) {
  if (state.path == nullptr) {
    return_request_state(state);
  } else {
    state.path->session().complete(state, status);
  }
}

}  // namespace

RequestState& borrow_request_state() {
  const std::lock_guard lock(spare_requests().mutex);
  RequestState* state = spare_requests().states.pop_front();
  return state != nullptr ? *state : spare_requests().all.emplace_back();
}

void return_request_state(RequestState& state) {
  const std::lock_guard lock(spare_requests().mutex);
  spare_requests().states.push_front(state);
}

bool Request::is_open() const {
  return state_ != nullptr && state_->use.load(std::memory_order_relaxed) == use_;
}

ConstBytes Request::header() const { return is_open() ? state_->request.header : ConstBytes(); }
Bytes Request::data() const { return is_open() ? state_->request.data : Bytes(); }
std::uint32_t Request::slot() const { return is_open() ? state_->request.slot : 0; }
BufferDescriptor Request::target() const {
  return is_open() ? state_->request.target : BufferDescriptor();
}

bool Request::prefers_mapped() const {
  return is_open() && state_->path != nullptr && state_->path->prefers_mapped();
}

bool Request::is_abandoned() const {
  return is_open() && (state_->path == nullptr || !state_->path->is_open());
}

int resp_mapped(Request request, MappedBytes data) {
  if (!request.is_open()) return EALREADY;
  RequestState& state = *request.state_;
  if (state.request.direction != Direction::read || data.bytes.size() != request.data().size())
    return EINVAL;
  if (!request.prefers_mapped())
    return resp_rdma(request, read_exactly(data.file, request.data(), data.offset));
  if (!state.end(request.use_)) return EALREADY;
  state.path->session().complete(state, 0, &data);
  return 0;
}

int resp_rdma(Request request, int status) {
  RequestState* state = request.state_;
  if (state == nullptr || !state->end(request.use_)) return EALREADY;
  if (status < 0 && status >= -kMaxStatus) status = -status;  // As kernel code would write it.
  if (status < 0 || status > kMaxStatus) status = EIO;
  if (state->loop->is_this_thread()) {
    complete_request(*state, status);
  } else {
    state->loop->post([state, status] { complete_request(*state, status); });
  }
  return 0;
}

}  // namespace farblk
