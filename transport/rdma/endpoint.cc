#include "transport/rdma/endpoint.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <poll.h>

#include <algorithm>

#include "protocol/rtrs.h"

namespace farblk::rdma {
namespace {

constexpr std::size_t kMaxQueuedMessages = 256;
constexpr std::size_t kCompletionsPerTurn = 64;

Error completion_error(const ibv_wc& completion) {
  const bool is_silence = completion.status == IBV_WC_RETRY_EXC_ERR;
  return {is_silence ? ETIMEDOUT : EIO, kConnectionEnded,
          fmt::format("{} ({}, status {}, vendor code {:#x})",
                      is_silence ? "the peer does not answer" : "a work request failed",
                      ibv_wc_status_str(completion.status), static_cast<int>(completion.status),
                      completion.vendor_err)};
}

}  // namespace

void Endpoint::Handler::on_immediate(QueuePair& /*from*/, std::uint32_t /*value*/,
                                     ConstBytes /*note*/) {
  throw breach("it sent immediate data out of turn");
}

void Endpoint::Handler::on_message(ConstBytes /*message*/) {
  throw breach("it sent a message out of turn");
}

void Endpoint::Handler::on_cm_event(const CmEvent& event) {
  if (event.type != RDMA_CM_EVENT_ESTABLISHED) throw error_of(event);
}

Endpoint::Endpoint(SystemLoop& loop, Path::Pointer path, LinkInfo info, Handler& handler,
                   Chore steps)
    : path_(std::move(path)),
      info_(std::move(info)),
      handler_(handler),
      builder_(loop, helpers_for(steps)),
      start_step_(loop, [this] { start_step(); }),
      flush_(loop, [this] { guard([&] { flush(); }); }),
      report_failure_(loop, [this] { handler_.on_failed(*failure_); }),
      next_turn_(loop, [this] { guard([&] { poll_all(); }); }),
      cm_watcher_(loop, [this](int) { guard([&] { on_cm_ready(); }); }),
      socket_watcher_(loop, [this](int) { guard([&] { on_socket_ready(); }); }),
      device_watcher_(loop, [this](int) { guard([&] { on_device_ready(); }); }),
      completion_watcher_(loop, [this](int) { guard([&] { on_completion_event(); }); }) {
  path_->alarm->set_bell(lifeline_.guard_on(loop, [this] { guard([&] { check_alarm(); }); }));
  refresh();
}

void Endpoint::refresh() {
  if (path_->cm_channel) cm_watcher_.watch(path_->cm_channel->fd, POLLIN);
  if (path_->socket) socket_watcher_.watch(path_->socket.get(), POLLIN);
  if (path_->completion_channel) completion_watcher_.watch(path_->completion_channel->fd, POLLIN);
  if (path_->device) device_watcher_.watch(path_->device->context()->async_fd, POLLIN);
  while (connections_seen_ < path_->connections.size()) {
    start_polling(path_->connections[connections_seen_++]);
  }
  if (!polled_.empty()) start_polling(*polled_.front());
}

// It starts at the end of the turn, since its caller may be in the midst of using the path.
void Endpoint::add_step(BuildStep step) {
  if (!is_open()) return;
  steps_.push_back(std::move(step));
  start_step_.schedule();
}

void Endpoint::start_step() {
  if (steps_.empty() || !builder_.is_idle()) return;
  stop_watching();
  builder_.offload([path = path_, work = std::move(steps_.front().work)] { work(*path); },
                   [this](const Error* error) { guard([&] { finish_step(error); }); });
}

void Endpoint::finish_step(const Error* error) {
  const std::function<void()> next = std::move(steps_.front().next);
  steps_.pop_front();
  if (error != nullptr) {
    handler_.on_build_failed(*error);
    throw Error(*error);
  }
  refresh();
  start_step_.schedule();
  flush_.schedule();
  next();
}

void Endpoint::stop_watching() {
  next_turn_.cancel();
  cm_watcher_.cancel();
  socket_watcher_.cancel();
  device_watcher_.cancel();
  completion_watcher_.cancel();
}

void Endpoint::send(QueuePair& connection, const Send& work) {
  if (!is_open()) return;
  connection.send(work);
  schedule_flush(connection);
}

void Endpoint::send_heartbeat() {
  if (!is_open() || is_building()) return;
  send(path_->connections.front(), {.immediate = rtrs::immediate(rtrs::ImmediateType::heartbeat)});
}

bool Endpoint::send_message(std::vector<std::byte> message) {
  FARBLK_CHECK(message.size() <= rtrs::kMaxMessageBytes);
  if (!is_open() || messages_.size() >= kMaxQueuedMessages) return false;
  messages_.push_back(std::move(message));
  flush_.schedule();
  return true;
}

void Endpoint::send_ahead_of_messages(std::vector<std::byte> message) {
  messages_.push_front(std::move(message));
  flush_.schedule();
}

bool Endpoint::send_control(ConstBytes message) {
  return send_message(rtrs::message(rtrs::MessageType::control, message));
}

Path::Pointer Endpoint::release() {
  start_step_.cancel();
  flush_.cancel();
  report_failure_.cancel();
  stop_watching();
  builder_.cancel();
  steps_.clear();
  if (!is_open()) return nullptr;
  path_->alarm->set_bell(nullptr);
  for (QueuePair* connection : polled_) connection->is_polled = false;
  for (QueuePair* connection : to_flush_) connection->is_to_flush = false;
  return std::move(path_);
}

void Endpoint::fail(const Error& error) {
  if (!is_open()) return;
  close();
  handler_.on_failed(error);
}

void Endpoint::fail_later(const Error& error) {
  close();
  failure_ = error;
  report_failure_.schedule();
}

void Endpoint::check_alarm() {
  if (const auto cause = path_->alarm->cause()) throw Error(*cause);
}

void Endpoint::on_device_ready() {
  path_->device->read_events();
  check_alarm();
  device_watcher_.watch(path_->device->context()->async_fd, POLLIN);
}

void Endpoint::on_cm_ready() {
  const auto read = [](Path& path) { return next_cm_event(path.cm_channel.get()); };
  if (!is_established_) return build(read, [this](const auto& event) { on_cm_event(event); });
  cm_watcher_.watch(path_->cm_channel->fd, POLLIN);
  on_cm_event(read(*path_));
}

void Endpoint::on_cm_event(const std::optional<CmEvent>& event) {
  if (!event) return;
  if (event->type == RDMA_CM_EVENT_DISCONNECTED) poll_all();  // The peer's last words come first.
  if (is_open()) handler_.on_cm_event(*event);
}

void Endpoint::on_socket_ready() {
  poll_all();
  throw closed_by_peer();
}

void Endpoint::on_completion_event() {
  ibv_comp_channel* channel = path_->completion_channel.get();
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  if (ibv_get_cq_event(channel, &queue, &context) == 0) {
    auto& connection = *static_cast<QueuePair*>(context);
    connection.count_event();
    if (!std::exchange(connection.is_polled, true)) polled_.push_back(&connection);
  } else if (errno != EAGAIN) {
    throw Error(errno, "cannot wait for RDMA completions");
  }
  completion_watcher_.watch(channel->fd, POLLIN);
  if (!next_turn_.is_running()) poll_all();
}

void Endpoint::start_polling(QueuePair& connection) {
  if (!std::exchange(connection.is_polled, true)) polled_.push_back(&connection);
  if (!next_turn_.is_running()) next_turn_.start({});
}

// A busy connection is looked at once per turn, with no interrupt and no system call of its own.
void Endpoint::poll_all() {
  for (std::size_t i = 0; i < polled_.size();) {
    QueuePair& connection = *polled_[i];
    bool is_busy = poll(connection);
    if (!is_busy) {
      connection.request_event();
      is_busy = poll(connection);  // What came in between raises no event.
    }
    if (!is_open()) return;
    if (is_busy) {
      ++i;
    } else {
      connection.is_polled = false;
      polled_[i] = polled_.back();
      polled_.pop_back();
    }
  }
  if (!polled_.empty()) start_polling(*polled_.front());
}

bool Endpoint::poll(QueuePair& connection) {
  std::array<ibv_wc, kCompletionsPerTurn> room;
  const auto completions = connection.poll(room);
  for (const ibv_wc& completion : completions) {
    dispatch(connection, completion);
    if (!is_open()) break;
  }
  return !completions.empty();
}

void Endpoint::dispatch(QueuePair& connection, const ibv_wc& completion) {
  if (completion.status == IBV_WC_WR_FLUSH_ERR) on_device_ready();  // It may know the cause.
  if (completion.status != IBV_WC_SUCCESS) throw completion_error(completion);
  schedule_flush(connection);
  if ((completion.opcode & IBV_WC_RECV) == 0) {
    ++acknowledged_sends_;
    connection.on_sent(completion);
    return;
  }
  ++info_.arrivals;
  QueuePair& control = path_->connections.front();
  if (std::exchange(is_holding_, false)) schedule_flush(control);
  const ConstBytes bytes = connection.on_received(completion);
  const std::uint32_t value = ntohl(completion.imm_data);
  if ((completion.wc_flags & IBV_WC_WITH_IMM) == 0) {
    if (&connection != &control) throw breach("it sent a message on a connection for requests");
    // A copy, since the buffer goes with the path if the handler closes it.
    handler_.on_message(std::vector(bytes.begin(), bytes.end()));
  } else if (rtrs::type_of(value) == rtrs::ImmediateType::heartbeat) {
    answer_heartbeat(value);
  } else if (rtrs::type_of(value) == rtrs::ImmediateType::heartbeat_answer) {
    handler_.on_heartbeat_answered();
  } else {
    handler_.on_immediate(connection, value, bytes);
  }
}

void Endpoint::answer_heartbeat(std::uint32_t value) {
  Send answer{.immediate = rtrs::immediate(rtrs::ImmediateType::heartbeat_answer)};
  if (rtrs::payload_of(value) == rtrs::kAnswerAtFullSize) {
    answer.opcode = IBV_WR_SEND_WITH_IMM;
    // The outbox holds nothing but what this peer has been sent anyway.
    answer.add(path_->outbox->piece(0, rtrs::kLargestPacket));
  }
  send(path_->connections.front(), answer);
}

void Endpoint::schedule_flush(QueuePair& connection) {
  if (!std::exchange(connection.is_to_flush, true)) to_flush_.push_back(&connection);
  flush_.schedule();
}

void Endpoint::fill_outbox() {
  for (std::size_t i = 0; i < kOutboxBuffers && !messages_.empty(); ++i) {
    QueuePair& control = path_->connections.front();
    if (outbox_sends_[i] > control.completed()) continue;
    const std::vector<std::byte>& message = messages_.front();
    std::ranges::copy(message, (*path_->outbox)[i].begin());
    outbox_sends_[i] = control.send(
        Send{.opcode = IBV_WR_SEND, .signal = true}.add(path_->outbox->piece(i, message.size())));
    messages_.pop_front();
    schedule_flush(control);
  }
}

void Endpoint::flush() {
  if (is_building()) return;
  fill_outbox();
  for (QueuePair* connection : to_flush_) {
    connection->is_to_flush = false;
    // Receives first, because what is sent invites the next arrival.
    connection->post_receives();
    const std::size_t posted = is_holding_ ? 0 : connection->flush();
    info_.work_requests += posted;
    if (posted > 0) ++info_.doorbells;
  }
  to_flush_.clear();
}

}  // namespace farblk::rdma
