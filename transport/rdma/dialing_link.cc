#include "transport/rdma/dialing_link.h"

#include <fmt/format.h>

#include <algorithm>

#include "protocol/rnbd.h"

namespace farblk::rdma {
namespace {

// Linux sends a connect request again after this long, plus the ack timeout.
constexpr std::chrono::milliseconds kCmResendPause{4300};
// So that a very long path timeout does not make a failed attempt last as long.
constexpr std::chrono::seconds kLongestAckAllowance{5};
constexpr std::size_t kMostEarlyMessages = 4096;
constexpr std::uint32_t kRoceHeaderBytes = 96;  // What Linux takes off an interface's MTU.

}  // namespace

DialingLink::DialingLink(SystemLoop& loop, const Uri& uri, const DialParameters& parameters,
                         ClientLinkEvents& events)
    : RdmaClientLink(loop, events),
      action_("cannot connect to " + uri.to_string()),
      has_mtu_option_(uri.scheme == "verbs"),
      traffic_(FabricOptions::of(uri).applied_to(
          {.ack_timeout = ack_timeout_for(parameters.path_timeout)})),
      connect_timeout_(parameters.connect_timeout),
      deadline_(loop, [this] { on_deadline(); }),
      trial_(std::make_shared<Region>(2 * rtrs::kLargestPacket)) {
  RdmaClientLink::add_memory(trial_);
  expect(Awaited::first_contact, no_answer());
}

void DialingLink::close() {
  deadline_.cancel();
  RdmaClientLink::close();
}

// Deadlines.

Duration DialingLink::time_for(Awaited awaited) const {
  const Duration ack =
      std::min<Duration>(time_of_ack_timeout(traffic_.ack_timeout), kLongestAckAllowance);
  Duration time = connect_timeout_;
  if (awaited == Awaited::connection_manager) time += kCmResendPause + ack;
  if (awaited == Awaited::round_trip) time += ack;
  if (awaited == Awaited::registration) time += connect_timeout_ * kAnsweredTimeoutFactor;
  return time;
}

void DialingLink::expect(Awaited awaited, Error lateness) {
  lateness_ = std::move(lateness);
  awaited_since_ = loop().now();
  is_extended_ = false;
  deadline_.start(time_for(awaited));
}

void DialingLink::on_deadline() {
  if (!endpoint().is_building()) return on_failed(lateness_.value_or(no_answer()));
  // The time went to our own adapter, and says nothing about the server.
  if (!std::exchange(is_extended_, true)) {
    return deadline_.start(connect_timeout_ * kAnsweredTimeoutFactor);
  }
  on_failed(Error(EBUSY, action_, kAdapterHangs, "see the kernel's log"));
}

bool DialingLink::is_given_up(const Error& error) const {
  const bool has_retried =
      loop().now() - awaited_since_ > time_of_ack_timeout(traffic_.ack_timeout);
  return error.code() == ETIMEDOUT || (error.code() == ECONNRESET && has_retried);
}

Error DialingLink::no_answer() const {
  return {ETIMEDOUT, action_, "no answer came", "check the address, the network and any firewall"};
}

Error DialingLink::nothing_passes() const {
  return {ECOMM, action_, "the server has accepted, but not even small RDMA packets get through",
          "let UDP port 4791 pass on RoCE, and check that both ends agree on the port, the GID, "
          "the partition and the traffic class"};
}

Error DialingLink::mtu_too_large(std::string_view symptom) const {
  const std::string cause = symptom.empty() ? "" : fmt::format(" ({})", symptom);
  return {
      EMSGSIZE, action_,
      fmt::format("small packets pass, but those of the path's MTU, {} bytes, do not{}", mtu_,
                  cause),
      fmt::format("on RoCE, give both interfaces and every switch between them an MTU of at "
                  "least {}, or lower {}",
                  mtu_ + kRoceHeaderBytes,
                  has_mtu_option_ ? "the path's with ?mtu=" : "that of this machine's interface")};
}

void DialingLink::refuse(const Refusal& refusal) {
  close();
  events().on_refused(refusal);
}

void DialingLink::on_failed(const Error& error) {
  // A packet that is too large for the first hop may also fail at once, as it does on Soft-RoCE.
  if (stage_ == Stage::large_packets && (is_given_up(error) || error.code() == EIO)) {
    RdmaClientLink::on_failed(mtu_too_large(error.what()));
  } else if (stage_ == Stage::small_packets && is_given_up(error)) {
    RdmaClientLink::on_failed(nothing_passes());
  } else {
    RdmaClientLink::on_failed(error);
  }
}

// The proof.

void DialingLink::prove_path(const rtrs::Acceptance& accepted, rtrs::InfoResponse response) {
  stage_ = Stage::preparing;
  server_ = std::move(response);
  endpoint().set_established();
  expect(Awaited::round_trip, nothing_passes());
  endpoint().build(
      [slots = server_.slots.size()](Path& path) {
        path.per_slot.emplace(path.domain.get(), slots, rtrs::kMaxTrailerSize);
        path.connections.back().start_receiving(sizeof(rtrs::ResponseNote));
      },
      [this, accepted] {
        adopt_slots(accepted, server_);
        stage_ = Stage::small_packets;
        expect(Awaited::round_trip, nothing_passes());
        endpoint().send_heartbeat();
      });
}

void DialingLink::on_heartbeat_answered() {
  if (is_connected()) {
    RdmaClientLink::on_heartbeat_answered();
  } else if (stage_ == Stage::small_packets) {
    try_large_packets();
  } else if (stage_ == Stage::large_packets && server_.welcome.version != 0) {
    finish();
  }
}

void DialingLink::try_large_packets() {
  // A kernel server gives all paths of a session the same slots, so the trial gets one that no
  // request ever uses. A farblk server gives each path its own.
  const bool is_kernel = server_.welcome.version == 0;
  std::uint32_t& depth = server_.welcome.limits.queue_depth;
  if (is_kernel && depth == 1) return finish();
  const std::uint32_t slot = is_kernel ? --depth : 0;

  stage_ = Stage::large_packets;
  expect(Awaited::round_trip, mtu_too_large({}));
  const Bytes zeroes = trial_->bytes().first(rtrs::kLargestPacket);
  endpoint().send(
      endpoint().path().connections.back(),
      Send{.opcode = is_kernel ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_WRITE_WITH_IMM,
           .immediate = rtrs::immediate(rtrs::ImmediateType::heartbeat, rtrs::kAnswerAtFullSize),
           .remote_address = server_.slots[slot].address,
           .remote_key = server_.slots[slot].key}
          .add(piece_of(zeroes, registration_of(zeroes)->lkey)));
  if (is_kernel) ask_kernel_for_large_reply(slot);
}

// It fills all the room that a question offers for the reply. The question lies just behind that
// room, so paths that connect at the same time keep out of each other's way by their sizes.
void DialingLink::ask_kernel_for_large_reply(std::uint32_t slot) {
  constexpr std::uint32_t kRoomForQuestion = 64;
  static std::atomic<std::uint32_t> trials;
  const std::uint32_t size =
      std::min(rtrs::kLargestPacket + kRoomForQuestion * trials++ % rtrs::kLargestPacket,
               server_.welcome.limits.max_io_size);
  const rnbd::SessionInfo question;
  submit({.slot = slot, .header = wire_bytes(question), .data = trial_->bytes().first(size)});
}

void DialingLink::on_response(const LinkResponse& response) {
  if (is_connected()) return RdmaClientLink::on_response(response);
  finish();
}

void DialingLink::finish() {
  stage_ = Stage::proven;
  expect(Awaited::registration, no_answer());
  register_buffers([this] {
    deadline_.cancel();
    report_connected(server_.welcome);
    for (const auto& message : std::exchange(early_messages_, {})) {
      if (endpoint().is_open()) RdmaClientLink::on_message(message);
    }
  });
}

// The server counts the path as up before we do.
void DialingLink::on_message(ConstBytes message) {
  if (is_connected()) return RdmaClientLink::on_message(message);
  if (early_messages_.size() >= kMostEarlyMessages) throw breach("it talks, but does not answer");
  early_messages_.emplace_back(message.begin(), message.end());
}

}  // namespace farblk::rdma
