#include "tests/rdma/raw_client.h"

#include <algorithm>

#include "core/system.h"
#include "core/text.h"

namespace farblk::rdma {
namespace {

constexpr int kRawResolveMilliseconds = 30'000;

}  // namespace

RawClient::RawClient(SystemLoop& loop, const Uri& server)
    : loop_(loop),
      server_(resolve(server.host, server.port).front()),
      hello_{.version = 0,
             .session = random_uuid(),
             .incarnation = {random_uuid()},
             .may_create_session = true,
             .session_name = to_hex(random_uuid())},
      endpoint_(loop, Path::create(), {}, *this) {
  endpoint_.path().cm_channel = open_cm_channel("cannot connect");
  endpoint_.set_established();  // A test may wait for the adapter.
  endpoint_.refresh();
}

bool RawClient::wait_for(const std::function<bool()>& condition) {
  if (!loop_.run_until([&] { return condition() || !is_open(); }, std::chrono::seconds(60))) {
    throw Error(ETIMEDOUT, "the server neither answered nor hung up");
  }
  return condition();
}

bool RawClient::connect(ConstBytes private_data) {
  private_data_ = private_data;
  Path& path = endpoint_.path();
  rdma_cm_id* id = path.ids.emplace_back(make_cm_id(path.cm_channel.get(), AF_INET)).get();
  if (rdma_resolve_addr(id, nullptr, for_cm(server_), kRawResolveMilliseconds) != 0) {
    throw Error(errno, "cannot resolve the server's address");
  }
  return wait_for([&, count = path.ids.size()] { return established_ == count; });
}

bool RawClient::connect(std::uint16_t connection, std::uint16_t connections) {
  return connect(wire_bytes(rtrs::connect_request(hello_, connection, connections)));
}

void RawClient::join(bool receive_responses) {
  if (!connect(0) || !connect(1)) throw Error(ECONNREFUSED, "cannot connect");
  endpoint_.path().connections.front().start_receiving(rtrs::kMaxMessageBytes);
  if (receive_responses) endpoint_.path().connections.back().start_receiving(0);
  endpoint_.send_message(rtrs::info_request(hello_, 0));
  if (!wait_for([&] { return !slots.empty(); })) throw Error(ECONNRESET, "cannot shake hands");
}

void RawClient::on_cm_event(const CmEvent& event) {
  Path& path = endpoint_.path();
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED) {
    rdma_resolve_route(event.id, kRawResolveMilliseconds);
  } else if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
    if (!path.device) path.use_device(Device::borrow(event.id->verbs), event.id->port_num);
    path.add_connection(event.id, client_queue_sizes(128));
    endpoint_.refresh();
    rdma_conn_param parameters = connection_parameters(private_data_);
    rdma_connect(event.id, &parameters);
  } else if (event.type == RDMA_CM_EVENT_ESTABLISHED) {
    accepted = rtrs::parse_acceptance(event.private_data).value();
    ++established_;
  } else {
    refusal = rtrs::parse_rejection(event.private_data);
    throw error_of(event);
  }
}

void RawClient::on_message(ConstBytes message) {
  slots = rtrs::parse_info_response(message, accepted).value().slots;
}

void RawClient::on_immediate(QueuePair& /*from*/, std::uint32_t value, ConstBytes /*note*/) {
  statuses_.push_back(rtrs::response_status(value));
}

void RawClient::send(std::size_t connection, Send work, ConstBytes bytes) {
  if (!is_open()) return;
  Path& path = endpoint_.path();
  if (path.exposed.empty()) path.expose(memory_);
  FARBLK_CHECK(fits(used_, bytes.size(), memory_->bytes().size()));
  const Bytes copy =
      memory_->bytes().subspan(std::exchange(used_, used_ + bytes.size()), bytes.size());
  std::ranges::copy(bytes, copy.begin());
  endpoint_.send(path.connections[connection],
                 work.add(piece_of(copy, path.exposed[0]->registration->lkey)));
}

void RawClient::overwrite(std::uint32_t slot, std::size_t offset, ConstBytes bytes) {
  send(1,
       {.opcode = IBV_WR_RDMA_WRITE,
        .remote_address = slots[slot].address + offset,
        .remote_key = slots[slot].key},
       bytes);
}

void RawClient::request(std::uint32_t slot, bool is_read, ConstBytes header, std::uint32_t size) {
  overwrite(slot, 0, data().first(is_read ? 0 : size));
  if (!is_open()) return;
  std::array<std::byte, rtrs::kMaxTrailerSize> trailer{};
  const BufferDescriptor target{address_of(data()), size,
                                endpoint_.path().exposed[0]->registration->rkey};
  const std::size_t trailer_size = rtrs::write_trailer(
      trailer, {.is_read = is_read, .data_size = size, .header = header, .target = target}, false);
  send(1,
       {.immediate = rtrs::request_immediate(accepted.geometry, slot, size + header.size()),
        .remote_address = slots[slot].address + size,
        .remote_key = slots[slot].key},
       ConstBytes(trailer).first(trailer_size));
}

std::optional<int> RawClient::next_status() {
  if (!wait_for([&] { return !statuses_.empty(); })) return std::nullopt;
  const int status = statuses_.front();
  statuses_.pop_front();
  return status;
}

bool RawClient::is_dropped() {
  return wait_for([&] { return !is_open(); });
}

}  // namespace farblk::rdma
