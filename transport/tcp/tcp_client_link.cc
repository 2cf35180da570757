#include "transport/tcp/tcp_client_link.h"

#include "core/net/tls.h"

namespace farblk {

TcpClientLink::TcpClientLink(SystemLoop& loop, const Uri& uri, DialParameters parameters,
                             ClientLinkEvents& events)
    : TcpLink(loop, events), parameters_(std::move(parameters)), client_events_(events) {
  if (uri.scheme != "tls") {
    dial(uri);
    return;
  }
  // Read for each attempt, so that a changed key needs no restart.
  // All attempts share the threads, or each would leave one behind while the files hang.
  static const auto readers = std::make_shared<Helpers>(4);
  key_reader_.emplace(loop, readers)
      .fetch(
          [files = parameters_.tls, uri] {
            return std::make_shared<TlsSession>(
                std::make_shared<TlsCredentials>(files, TlsCredentials::Role::client), uri.user,
                uri.host);
          },
          [this, uri](std::shared_ptr<TlsSession> session, const Error* error) {
            if (error != nullptr) return fail(*error);
            tls_ = std::move(session);
            dial(uri);
          });
}

void TcpClientLink::dial(const Uri& uri) {
  dialer_.emplace(
      loop_, uri, [this](Fd socket, const Error* error) { on_dialed(std::move(socket), error); },
      parameters_.first_address);
}

void TcpClientLink::close() {
  key_reader_.reset();
  dialer_.reset();
  TcpLink::close();
}

void TcpClientLink::on_dialed(Fd socket, const Error* error) {
  if (error != nullptr) {
    fail(*error);
    return;
  }
  info_ = describe_socket(socket.get());
  info_.host_addresses = dialer_->address_count();
  dialer_.reset();
  try {
    stream_.emplace(loop_, Connection{.socket = std::move(socket), .tls = std::move(tls_)},
                    static_cast<Handler&>(*this));
  } catch (const Error& failure) {
    fail(failure);
    return;
  }
  write_greeting(*stream_, FrameType::hello, encode(parameters_.hello));
  client_events_.on_resolved();
}

void TcpClientLink::on_input() {
  if (slots_.empty()) take_greeting();
  if (!slots_.empty()) TcpLink::on_input();
}

void TcpClientLink::take_greeting() {
  Frame frame;
  const ParseResult result = read_greeting(*stream_, frame);
  if (result == ParseResult::incomplete) return;
  if (result == ParseResult::malformed) {
    fail(Error(EPROTO, "cannot connect", "what answers there is not a farblk listener",
               "check the port and the scheme"));
    return;
  }
  if (frame.header.type == FrameType::refusal) {
    if (const auto refusal = decode_refusal(frame.body)) {
      close();
      client_events_.on_refused(*refusal);
      return;
    }
  }
  const auto welcome =
      frame.header.type == FrameType::welcome ? decode<Welcome>(frame.body) : std::nullopt;
  if (!welcome || welcome->version != kProtocolVersion || !is_valid(welcome->limits)) {
    fail_protocol("the server's greeting is malformed");
    return;
  }
  if (stream_->tls() != nullptr) info_.peer_identity = stream_->tls()->proof()->identity;
  try {
    landing_.emplace(welcome->limits.max_io_size);
  } catch (const Error& error) {
    return fail(error);
  }
  slots_.resize(welcome->limits.queue_depth);
  client_events_.on_connected(*welcome);
}

void TcpClientLink::submit(const LinkRequest& request) {
  if (!is_open()) return;
  const bool is_write = request.direction == Direction::write;
  write_frame(*stream_,
              {.type = is_write ? FrameType::write : FrameType::read,
               .slot = static_cast<std::uint16_t>(request.slot),
               .length = static_cast<std::uint32_t>(request.data.size()),
               .checksum = request.checksum,
               .address = is_write ? 0 : reinterpret_cast<std::uintptr_t>(request.data.data())},
              request.header);
  if (is_write) stream_->write_borrowed(request.data);
  last_sign_of_life_ = loop_.now();
  const Bytes target =
      request.may_land_elsewhere ? landing_->bytes().first(request.data.size()) : request.data;
  slots_[request.slot] = {.in_flight = true,
                          .read_target = is_write ? Bytes() : target,
                          .mark = stream_->written_bytes()};
}

std::uint64_t TcpClientLink::loan_mark(std::uint32_t slot) const {
  return slot < slots_.size() ? slots_[slot].mark : 0;
}

void TcpClientLink::on_frame(const Frame& frame) {
  const FrameHeader& header = frame.header;
  if (header.type != FrameType::response || header.slot >= slots_.size() ||
      !slots_[header.slot].in_flight) {
    fail_protocol("the server answered a request that was not made");
    return;
  }
  const Bytes target = header.status == 0 ? slots_[header.slot].read_target : Bytes();
  if (header.length != target.size()) {
    fail_protocol("a response has the wrong length");
    return;
  }
  arriving_ = {.slot = header.slot, .status = header.status, .checksum = header.checksum};
  if (contains(landing_->bytes(), target)) arriving_.elsewhere = target;
  expect_data(target);
}

void TcpClientLink::on_data() {
  slots_[arriving_.slot].in_flight = false;
  client_events_.on_response(arriving_);
}

}  // namespace farblk
