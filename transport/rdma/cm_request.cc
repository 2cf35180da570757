#include "transport/rdma/cm_request.h"

#include "protocol/rtrs.h"
#include "transport/rdma/background.h"

namespace farblk::rdma {
namespace {

constexpr std::string_view kCannotAccept = "cannot accept an RDMA connection";

void reject_id(rdma_cm_id* id, const Refusal& refusal, std::uint8_t version) {
  const auto answer = rtrs::rejection(refusal, version);
  rdma_reject(id, answer.data(), static_cast<std::uint8_t>(answer.size()));
}

// The connection manager gives a server's queue pair the client's traffic class, whatever options
// are set. So for another one, we move it through its states ourselves.
void connect_with_tos(rdma_cm_id* id, QueuePair& connection, std::uint8_t tos) {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attributes{.qp_state = state};
    int mask = 0;
    if (rdma_init_qp_attr(id, &attributes, &mask) != 0) throw Error(errno, kCannotAccept);
    attributes.ah_attr.grh.traffic_class = tos;
    attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 0;  // RTRS never reads.
    if (const int code = ibv_modify_qp(connection.get(), &attributes, mask)) {
      throw Error(code, kCannotAccept);
    }
  }
}

}  // namespace

CmRequest::Pointer CmRequest::create(std::shared_ptr<rdma_event_channel> channel, rdma_cm_id* id) {
  return {new CmRequest{std::move(channel), CmId(id)}, [](CmRequest* request) {
            in_background(Chore::build, [request] {
              if (request->id) reject_id(request->id.get(), request->refusal, request->version);
              delete request;
            });
          }};
}

void CmRequest::accept(Path& path, const Limits& limits, const FabricOptions& options) {
  rdma_cm_id* const accepted = id.get();
  const bool is_control = path.connections.empty();
  try {
    if (is_control) path.cm_channel = open_cm_channel(kCannotAccept);
    if (rdma_migrate_id(accepted, path.cm_channel.get()) != 0) throw Error(errno, kCannotAccept);
    path.ids.push_back(std::move(id));
    if (is_control) path.use_device(Device::borrow(accepted->verbs), accepted->port_num);
    if (options.ack_timeout) {
      set_cm_option(accepted, RDMA_OPTION_ID_ACK_TIMEOUT, *options.ack_timeout);
    }
    QueuePair& connection = path.add_connection(
        options.tos ? nullptr : accepted, is_control ? control_queue_sizes(limits.queue_depth)
                                                     : server_queue_sizes(limits.queue_depth));
    if (options.tos) connect_with_tos(accepted, connection, *options.tos);
    if (is_control) connection.start_receiving(rtrs::kMaxMessageBytes);
    const auto response = rtrs::acceptance(limits, version);
    rdma_conn_param parameters = connection_parameters(wire_bytes(response));
    parameters.qp_num = connection.get()->qp_num;
    if (rdma_accept(accepted, &parameters) != 0) throw Error(errno, kCannotAccept);
    connection.shorten_retry_pause();
  } catch (const Error& error) {
    reject_id(accepted, {RefusalCode::out_of_resources, error.what()}, version);
    throw;
  }
}

}  // namespace farblk::rdma
