#pragma once

#include "block/driver_frontend.h"
#include "nbd/device.h"
#include "nbd/server.h"

namespace farblk {

// Serves a mapping as /dev/nbdN.
class DeviceFrontend final : public DriverFrontend, private Catalog {
 public:
  DeviceFrontend(SystemLoop& loop, const FrontendOptions& options);

  void abandon() override;

 private:
  // The kernel does not negotiate.
  std::vector<std::string> list(const Peer&) override { return {}; }
  void find(const std::string&, const Peer&, Found found) override { found(std::nullopt); }

  std::string device_name() const override { return device_ ? device_->name() : ""; }
  void connect() override;
  void adjust() override;
  void withdraw(std::function<void(const std::string&)> done) override;
  void wind_down(Ending ending) override;
  void fail_requests() override { server_.drop_clients(); }
  void read_partitions(bool was_attached);
  nbd::Device::Settings settings() const { return {backend_, offer().geometry, patience_}; }

  std::string backend_;
  std::chrono::seconds patience_;
  std::optional<nbd::Device> wanted_, device_;  // The latter while it is configured as ours.
  bool is_connected_ = false;
  nbd::Server server_;
};

}  // namespace farblk
