#include "nvme/newcomer.h"

#include "core/log.h"
#include "core/net/access_rule.h"
#include "core/net/local_peer.h"
#include "core/net/nvme_key.h"
#include "core/net/tls.h"

namespace farblk::nvme {

std::string describe_host(const Peer& peer) {
  return fmt::format("the NVMe host {}{}at {}", peer.nqn, peer.nqn.empty() ? "" : " ",
                     peer.address);
}

Newcomer::Newcomer(SystemLoop& loop, Setup setup)
    : loop_(loop),
      setup_(std::move(setup)),
      applicant_{.peer = peer_of(setup_.socket.get()),
                 .listener = SocketAddress::local_of(setup_.socket.get())},
      queue_(loop,
             {.label = describe_host(applicant_.peer),
              .link = {{.socket = std::move(setup_.socket)}},
              .awaits_greeting = true,
              .pool = setup_.pool},
             *this),
      deadline_(loop, [this] { abandon("it has not connected in time"); }) {
  if (setup_.credentials)
    queue_.pdus().stream().start_tls(std::make_shared<TlsSession>(setup_.credentials));
  deadline_.start(setup_.time_limit);
}

Status Newcomer::prepare(Command& command) {
  command.transfer = sizeof(nvmf_connect_data);
  const Submission& entry = command.entry;
  return entry.is_fabrics() && entry.kind() == nvme_fabrics_type_connect ? kSuccess
                                                                         : kOutOfSequence;
}

void Newcomer::execute(Command& command) {
  connect_ = &command;
  const auto parsed = parse_connect(command.entry, command.buffer);
  if (const auto* failure = std::get_if<ConnectFailure>(&parsed)) return refuse(*failure);
  applicant_.connect = std::get<Connect>(parsed);
  applicant_.peer.nqn = applicant_.connect.host_nqn;
  if (const TlsSession* tls = queue_.pdus().stream().tls()) {
    applicant_.proof = tls->proof();
    applicant_.peer.identity = applicant_.proof->identity;
    if (const auto holder = NvmeKeyHolder::of(applicant_.proof->identity)) {
      if (holder->host_nqn != applicant_.connect.host_nqn ||
          holder->subsystem_nqn != applicant_.connect.subsystem_nqn) {
        return refuse({retry_after(NVME_SC_CONNECT_INVALID_HOST, NVME_SCT_CMD_SPECIFIC), 0,
                       "its key is for another host or subsystem"});
      }
      applicant_.peer.identity = "psk:" + holder->host_nqn;
    }
  }
  loop_.post(lifeline_.guard(setup_.applies));
}

bool Newcomer::is_waiting() {
  // It has connected without reading our earlier answers.
  if (queue_.pdus().takes_input() && queue_.pdus().stream().unsent_bytes() != 0)
    abandon("it does not read");
  return connect_ != nullptr && queue_.pdus().takes_input();
}

void Newcomer::refuse(const ConnectFailure& failure) {
  log::warning("refused {}: {}", describe_host(applicant_.peer), failure.reason);
  queue_.answer(*std::exchange(connect_, nullptr), failure.status, failure.result);
}

Queue::Setup Newcomer::admit() {
  const Connect& connect = applicant_.connect;
  Queue::Setup next{.label = describe_host(applicant_.peer),
                    .id = connect.queue,
                    .size = connect.size,
                    .has_flow_control = connect.has_flow_control,
                    .may_lend_pages = is_root_or_own_user(applicant_.peer.user) ||
                                      comes_through_adapter(queue_.pdus().stream().socket()),
                    .pool = setup_.pool};
  next.link = queue_.release();
  on_closed();
  return next;
}

void Newcomer::abandon(std::string_view why) {
  if (!why.empty() && queue_.is_open())
    log::warning("dropped {}: {}", describe_host(applicant_.peer), why);
  queue_.close();
  on_closed();
}

void Newcomer::on_closed() {
  deadline_.cancel();
  loop_.post(lifeline_.guard(setup_.gone));
}

}  // namespace farblk::nvme
