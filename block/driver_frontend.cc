#include "block/driver_frontend.h"

#include "block/kernel_device.h"
#include "block/sectors.h"
#include "core/log.h"

namespace farblk {

namespace {

constexpr std::size_t kMostDeviceCalls = 16;

}  // namespace

DriverFrontend::DriverFrontend(SystemLoop& loop, std::string mapping_name)
    : mapping_name_(std::move(mapping_name)),
      device_calls_(loop, kMostDeviceCalls),
      withdrawal_limit_(loop, [this] {
        for (const auto& done : std::exchange(awaiting_withdrawal_, {}))
          done("the device is busy with I/O");
      }) {}

void DriverFrontend::start(Offer offer, std::function<void(const Error*)> ready) {
  if (!become_io_flusher()) {
    log::warning("mapping {}: may stall when memory is short; give it CAP_SYS_RESOURCE",
                 mapping_name_);
  }
  for (EventLoop* loop : offer.further_loops) loop->post(become_io_flusher);
  offer_ = std::move(offer);
  ready_ = std::move(ready);
  needs_connecting_ = true;
  resized(offer_.geometry);
}

std::string DriverFrontend::address() const {
  return device_name().empty() ? "" : "/dev/" + device_name();
}

std::uint32_t DriverFrontend::smallest_request() const { return kSectorUnit; }

void DriverFrontend::resized(const Geometry& geometry) {
  offer_.geometry = geometry;
  warn_of_partial_sector(mapping_name_, geometry);
  needs_adjusting_ = true;
  advance();
}

void DriverFrontend::connect_again() {
  needs_connecting_ = true;
  advance();
}

void DriverFrontend::forget_contents(const std::function<void()>& done) {
  awaiting_partitions_.push_back(done);
  advance();
}

void DriverFrontend::withdraw_if_unused(const std::function<void(const std::string&)>& done) {
  if (is_calling_driver_ && awaiting_withdrawal_.empty()) {
    // That call may wait for I/O for as long as an outage lasts, and an unmap must be answered.
    withdrawal_limit_.start(std::chrono::seconds(5));
  }
  awaiting_withdrawal_.push_back(done);
  advance();
}

void DriverFrontend::stop(Ending ending, std::function<void()> stopped) {
  ending_ = ending;
  ready_ = {};
  stopped_ = std::move(stopped);
  ending == Ending::forced_unmap ? force_unmap() : advance();
}

void DriverFrontend::force_unmap() {
  ending_ = Ending::forced_unmap;
  fail_requests();
  advance();
}

void DriverFrontend::advance() {
  while (!is_calling_driver_) {
    if (ending_) {
      for (const auto& done : std::exchange(awaiting_partitions_, {})) done();
      for (const auto& done : std::exchange(awaiting_withdrawal_, {}))
        done("it is already stopping");
      return wind_down(*ending_);
    }
    if (std::exchange(needs_connecting_, false)) {
      connect();
    } else if (!device_name().empty() && std::exchange(needs_adjusting_, false)) {
      adjust();
    } else if (!awaiting_withdrawal_.empty()) {
      withdraw([waiters = std::exchange(awaiting_withdrawal_, {})](const std::string& usage) {
        for (const auto& done : waiters) done(usage);
      });
    } else {
      if (!awaiting_partitions_.empty()) reread_partitions_aside();
      return;
    }
  }
}

void DriverFrontend::reread_partitions_aside() {
  device_calls_.offload(
      [name = device_name()] {
        if (!name.empty()) reread_partitions(name);
      },
      [this, waiters = std::exchange(awaiting_partitions_, {})](const Error* error) {
        if (error != nullptr) log::warning("mapping {}: {}", mapping_name_, error->what());
        for (const auto& done : waiters) done();
      });
}

void DriverFrontend::call_driver(const std::function<void()>& call, Done done) {
  is_calling_driver_ = true;
  device_calls_.offload(call, [this, done = std::move(done)](const Error* error) {
    done(error);
    is_calling_driver_ = false;
    advance();
  });
}

void DriverFrontend::announce() {
  if (ready_) std::exchange(ready_, {})(nullptr);
}

void DriverFrontend::report(const Error* error) {
  if (error == nullptr) return;
  if (ready_) {
    std::exchange(ready_, {})(error);
  } else {
    log::error("mapping {}: {}", mapping_name_, error->what());
  }
}

}  // namespace farblk
