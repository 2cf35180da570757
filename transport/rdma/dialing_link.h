// What both kinds of client link do while they connect: give each step a deadline of its own, and
// prove that the path carries small and full-size packets before it counts as up.
#pragma once

#include "transport/rdma/client_link.h"
#include "transport/rdma/fabric_options.h"

namespace farblk::rdma {

class DialingLink : public RdmaClientLink {
 public:
  void close() override;
  bool has_own_deadlines() const override { return true; }

 protected:
  DialingLink(SystemLoop& loop, const Uri& uri, const DialParameters& parameters,
              ClientLinkEvents& events);

  const std::string& action() const { return action_; }
  const verbs_exchange::Traffic& traffic() const { return traffic_; }

  // What the attempt waits for, which decides how long it may take.
  enum class Awaited : std::uint8_t {
    first_contact,
    connection_manager,  // Which sends a lost packet again only after seconds.
    round_trip,
    registration,  // Of memory, at either end.
  };
  Duration time_for(Awaited awaited) const;
  // Fails the attempt with `lateness` unless the next call comes in time.
  void expect(Awaited awaited, Error lateness);
  // Whether `error` can be an adapter, ours or the server's, that has given up on what is awaited.
  bool is_given_up(const Error& error) const;
  Error no_answer() const;
  Error nothing_passes() const;
  // `symptom` is empty if the packet simply never came.
  Error mtu_too_large(std::string_view symptom) const;
  void set_mtu(std::uint32_t bytes) { mtu_ = bytes; }  // Once the queue pairs are connected.

  // Takes over once the server has sent its slots.
  void prove_path(const rtrs::Acceptance& accepted, rtrs::InfoResponse response);
  bool has_slots() const { return stage_ != Stage::dialing; }
  void refuse(const Refusal& refusal);

  void on_message(ConstBytes message) override;
  void on_failed(const Error& error) override;

 private:
  enum class Stage : std::uint8_t { dialing, preparing, small_packets, large_packets, proven };

  void on_deadline();
  void try_large_packets();
  void ask_kernel_for_large_reply(std::uint32_t slot);
  void finish();
  void on_heartbeat_answered() override;
  void on_response(const LinkResponse& response) override;

  std::string action_;
  bool has_mtu_option_;
  verbs_exchange::Traffic traffic_;
  Duration connect_timeout_;
  std::optional<Error> lateness_;
  TimePoint awaited_since_;
  bool is_extended_ = false;
  Timer deadline_;

  Stage stage_ = Stage::dialing;
  rtrs::InfoResponse server_;
  std::uint32_t mtu_ = 0;
  std::shared_ptr<const Region> trial_;  // What the large packets come from and go to.
  std::vector<std::vector<std::byte>> early_messages_;
};

}  // namespace farblk::rdma
