#pragma once

#include <optional>

#include "block/frontend.h"
#include "core/loop/offload.h"

namespace farblk {

// A front-end that makes a block device through a driver of the kernel. The device outlives the
// process, unless it is unmapped.
//
// A call to such a driver may wait for I/O that our own loop serves. So this class runs the calls
// on helper threads, one at a time, and decides which comes next.
class DriverFrontend : public Frontend {
 public:
  void start(Offer offer, std::function<void(const Error*)> ready) final;
  std::string address() const final;
  void resized(const Geometry& geometry) final;
  std::uint32_t smallest_request() const final;
  void forget_contents(const std::function<void()>& done) final;
  void withdraw_if_unused(const std::function<void(const std::string&)>& done) final;
  bool expects_successor() const final { return !device_name().empty() || is_calling_driver_; }
  void stop(Ending ending, std::function<void()> stopped) final;
  void force_unmap() final;

 protected:
  DriverFrontend(SystemLoop& loop, std::string mapping_name);

  virtual std::string device_name() const = 0;  // Such as "nbd0", while a device is ours.
  // The steps. Each may use call_driver() once.
  // After start() and connect_again(). It leads to report() or announce().
  virtual void connect() = 0;
  virtual void adjust() = 0;  // To the geometry of offer().
  virtual void withdraw(std::function<void(const std::string& usage)> done) = 0;
  virtual void wind_down(Ending ending) = 0;  // Again after each of its calls to the driver.
  // For a forced unmap. It does not wait its turn, since a call to the driver may wait for these.
  virtual void fail_requests() = 0;

  void call_driver(const std::function<void()>& call, Done done);
  bool is_calling_driver() const { return is_calling_driver_; }
  void connect_again();
  bool is_starting() const { return ready_ != nullptr; }
  void announce();                  // That the device is ready, unless that is known.
  void report(const Error* error);  // As the failure of the start, or else in the log.
  // Empty the second time.
  std::function<void()> take_stopped() { return std::exchange(stopped_, {}); }

  const std::string& mapping_name() const { return mapping_name_; }
  const Offer& offer() const { return offer_; }
  Offloader& device_calls() { return device_calls_; }

 private:
  void advance();
  void reread_partitions_aside();

  std::string mapping_name_;
  Offer offer_;
  Offloader device_calls_;
  Timer withdrawal_limit_;

  // What is left to do.
  bool is_calling_driver_ = false, needs_connecting_ = false, needs_adjusting_ = false;
  std::vector<std::function<void()>> awaiting_partitions_;
  std::vector<std::function<void(const std::string&)>> awaiting_withdrawal_;
  std::optional<Ending> ending_;
  std::function<void(const Error*)> ready_;
  std::function<void()> stopped_;
};

}  // namespace farblk
