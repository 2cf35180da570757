#pragma once

#include "block/frontend.h"
#include "core/loop/offload.h"
#include "nbd/device.h"
#include "nbd/server.h"

namespace farblk {

// Serves a mapping as /dev/nbdN. The device outlives the process, unless it is unmapped.
class DeviceFrontend final : public Frontend, private Catalog {
 public:
  DeviceFrontend(UringLoop& loop, const FrontendOptions& options);

  void start(Offer offer, std::function<void(const Error*)> ready) override;
  std::string address() const override { return device_ ? device_->path() : ""; }
  void resized(const Geometry& geometry) override;
  std::uint32_t smallest_request() const override { return 512; }
  void forget_contents(const std::function<void()>& done) override;
  void withdraw_if_unused(const std::function<void(const std::string&)>& done) override;
  bool expects_successor() const override { return device_ || is_calling_driver_; }
  void stop(Ending ending, std::function<void()> stopped) override;
  void abandon() override;

 private:
  // The kernel does not negotiate.
  std::vector<std::string> list(const Peer&) override { return {}; }
  void find(const std::string&, const Peer&, Found found) override { found(std::nullopt); }

  void advance();
  void connect();
  void read_partitions(bool was_attached);
  void read_partitions_again();
  void adjust();
  void try_to_withdraw();
  void wind_down(Ending ending);
  void report(const Error* error);
  void warn_of_partial_sector() const;
  // For what must not overlap with the driver's other commands.
  void call_driver(const std::function<void()>& call, Done done);

  std::string mapping_name_;
  nbd::Device::Settings settings_;
  std::optional<nbd::Device> wanted_, device_;  // The latter while it is configured as ours.
  Offer offer_;
  nbd::Server server_;
  Offloader device_calls_;  // Any of them may wait for I/O that this loop serves.
  Timer withdrawal_limit_;

  // What is left to do. The driver is asked for one thing at a time.
  bool is_calling_driver_ = false;
  bool needs_socket_ = false;
  bool needs_adjusting_ = false;
  std::vector<std::function<void()>> awaiting_partitions_;
  std::vector<std::function<void(const std::string&)>> awaiting_withdrawal_;
  std::optional<Ending> ending_;
  std::function<void(const Error*)> ready_;
  std::function<void()> stopped_;
};

}  // namespace farblk
