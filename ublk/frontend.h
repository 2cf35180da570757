#pragma once

#include "block/driver_frontend.h"
#include "ublk/device.h"
#include "ublk/queue_set.h"

namespace farblk {

// Serves a mapping as /dev/ublkbN.
class UblkFrontend final : public DriverFrontend {
 public:
  static bool is_meant_by(std::string_view device) {
    return device == "ublk" || device.starts_with("/dev/ublk");
  }

  UblkFrontend(SystemLoop& loop, const FrontendOptions& options);

  std::string problem() const override { return problem_; }
  void abandon() override;

 private:
  enum class Stage : std::uint8_t { unconnected, fetching, going_live, live };

  std::string device_name() const override { return device_ ? device_->name() : ""; }
  void connect() override;
  void adjust() override;
  void withdraw(std::function<void(const std::string&)> done) override;
  void wind_down(Ending ending) override;
  void fail_requests() override;
  void open_queues();
  void go_live();
  void on_lost(const Error& error);

  SystemLoop& loop_;
  std::uint64_t token_;
  std::optional<std::uint32_t> wanted_;
  std::optional<ublk::Device> device_;  // While it is ours, also if a predecessor left it.
  bool is_new_ = false;                 // We have added it, and it is not live yet.
  bool is_leaving_ = false;             // We may be removing it.
  Stage stage_ = Stage::unconnected;
  std::optional<ublk::QueueSet> queues_;
  std::string problem_;
};

}  // namespace farblk
