#include "transport/tcp/tcp_server_link.h"

#include <algorithm>

namespace farblk {

TcpServerLink::TcpServerLink(SystemLoop& loop, Connection connection, LinkInfo info,
                             const Welcome& welcome, ServerLinkEvents& events)
    : TcpLink(loop, events),
      server_events_(events),
      limits_(welcome.limits),
      slots_(limits_.queue_depth),
      report_setup_error_(loop, [this] { fail(*setup_error_); }) {
  info_ = std::move(info);
  try {
    buffers_.emplace(limits_);
    stream_.emplace(loop, std::move(connection), static_cast<Handler&>(*this));
    write_greeting(*stream_, FrameType::welcome, encode(welcome));
  } catch (const Error& error) {
    setup_error_ = error;
    report_setup_error_.schedule();
  }
}

std::uint64_t TcpServerLink::loan_mark(std::uint32_t slot) const {
  return slot < slots_.size() ? slots_[slot].mark : 0;
}

bool TcpServerLink::has_delivered() {
  // The kernel of a frozen client would go on accepting our heartbeats for days.
  constexpr std::uint64_t kMoreThanAHeartbeat = 256;
  if (!is_open()) return false;
  const std::uint64_t total = acknowledged_bytes(stream_->socket());
  return total >= std::exchange(bytes_delivered_, total) + kMoreThanAHeartbeat;
}

void TcpServerLink::on_frame(const Frame& frame) {
  const FrameHeader& header = frame.header;
  if (header.type == FrameType::response || header.slot >= slots_.size() ||
      header.length > limits_.max_io_size) {
    fail_protocol("a request exceeds the session's limits");
    return;
  }
  if (slots_[header.slot].busy) {
    fail_protocol("a request reuses a slot that is in flight");
    return;
  }
  const bool is_write = header.type == FrameType::write;
  const std::uint32_t read_length = is_write ? 0 : header.length.value();
  buffers_->on_sent(stream_->sent_bytes());
  const Bytes buffer = buffers_->take(header.length);
  slots_[header.slot] = {.busy = true, .is_read = !is_write, .buffer = buffer};
  ++busy_slots_;
  std::ranges::copy(frame.body, arriving_header_.begin());
  arriving_ = {.slot = header.slot,
               .direction = is_write ? Direction::write : Direction::read,
               .header = std::span(arriving_header_).first(frame.body.size()),
               .data = buffer,
               .checksum = header.checksum,
               .target = {.address = header.address, .length = read_length}};
  expect_data(is_write ? arriving_.data : Bytes());
}

void TcpServerLink::on_data() { server_events_.on_request(arriving_); }

void TcpServerLink::respond(const LinkResponse& response) {
  if (!is_open()) return;
  const SlotUse use = slots_[response.slot];
  const Bytes data = use.is_read && response.status == 0 ? use.buffer : Bytes();
  write_frame(*stream_, {.type = FrameType::response,
                         .slot = static_cast<std::uint16_t>(response.slot),
                         .status = static_cast<std::uint16_t>(response.status),
                         .length = static_cast<std::uint32_t>(data.size()),
                         .checksum = response.checksum});
  response.mapped != nullptr ? stream_->write_mapped(std::move(*response.mapped), data)
                             : stream_->write_borrowed(data);
  data.empty() ? buffers_->give_back(use.buffer)
               : buffers_->give_back_at(stream_->written_bytes(), use.buffer);
  slots_[response.slot] = {.mark = stream_->written_bytes()};
  --busy_slots_;
  last_sign_of_life_ = loop_.now();
}

void TcpServerLink::trim() {
  if (!is_open() || busy_slots_ != 0 || stream_->unsent_bytes() != 0) return;
  buffers_->discard_contents();
  TcpLink::trim();
}

}  // namespace farblk
