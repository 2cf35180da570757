#include "nbd/device_frontend.h"

#include <sys/prctl.h>

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::size_t kMostDeviceCalls = 16;

// Even a mapping that fails fast in an outage must be able to restart.
std::chrono::seconds patience_for(std::chrono::milliseconds outage_limit) {
  return std::clamp<std::chrono::seconds>(std::chrono::floor<std::chrono::seconds>(outage_limit),
                                          std::chrono::seconds(30), std::chrono::years(10));
}

std::optional<nbd::Device> parse_wanted_device(const std::string& text) {
  const auto device = nbd::Device::parse(text);
  if (!device && text != "auto") {
    throw Error(EINVAL, "cannot attach " + printable(text), "that is not an NBD device",
                "use /dev/nbdN or auto");
  }
  return device;
}

}  // namespace

DeviceFrontend::DeviceFrontend(UringLoop& loop, const FrontendOptions& options)
    : mapping_name_(options.mapping_name),
      // With the owner in it, only a process that holds the mapping's evidence takes over the
      // device and what the kernel has cached of it. The name is for udev.
      settings_{.backend = "farblk:" + to_hex(options.owner) + ":" + options.mapping_name,
                .patience = patience_for(options.outage_limit)},
      wanted_(parse_wanted_device(options.address)),
      server_(loop, *this),
      device_calls_(loop, kMostDeviceCalls),
      withdrawal_limit_(loop, [this] {
        for (const auto& waiter : std::exchange(awaiting_withdrawal_, {}))
          waiter("the device is busy with I/O");
      }) {
  nbd::Device::check_support();
  device_ = nbd::Device::find(settings_.backend);
  if (device_ && wanted_ && device_ != wanted_) {
    throw Error(EEXIST, "cannot attach " + wanted_->path(),
                "this mapping is still attached as " + device_->path(), "use that, or auto");
  }
}

void DeviceFrontend::start(Offer offer, std::function<void(const Error*)> ready) {
  // Otherwise an allocation here could wait for the writeback that only this thread can serve.
  if (prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0) != 0) {
    log::warning("mapping {}: may stall when memory is short; give it CAP_SYS_RESOURCE",
                 mapping_name_);
  }
  offer_ = std::move(offer);
  ready_ = std::move(ready);
  needs_socket_ = true;
  resized(offer_.geometry);
}

void DeviceFrontend::resized(const Geometry& geometry) {
  settings_.geometry = geometry;
  warn_of_partial_sector();
  needs_adjusting_ = true;
  advance();
}

void DeviceFrontend::warn_of_partial_sector() const {
  const Geometry& geometry = settings_.geometry;
  const std::uint64_t rest = geometry.size - nbd::size_in_whole_sectors(geometry);
  if (rest == 0) return;
  log::warning(
      "mapping {}: its size, {} bytes, is not a multiple of {}, so the block device leaves out the "
      "last {} bytes; --nbd serves them all",
      mapping_name_, geometry.size, nbd::sector_size(geometry), rest);
}

void DeviceFrontend::advance() {
  if (is_calling_driver_) return;
  if (ending_) {
    for (const auto& done : std::exchange(awaiting_partitions_, {})) done();
    for (const auto& done : std::exchange(awaiting_withdrawal_, {})) done("it is already stopping");
    wind_down(*ending_);
  } else if (std::exchange(needs_socket_, false)) {
    connect();
  } else if (device_ && std::exchange(needs_adjusting_, false)) {
    adjust();
  } else if (!awaiting_withdrawal_.empty()) {
    try_to_withdraw();
  } else if (!awaiting_partitions_.empty()) {
    read_partitions_again();
  }
}

void DeviceFrontend::connect() {
  const auto attached = std::make_shared<std::optional<nbd::Device::Attached>>();
  const auto call = [attached, known = device_, wanted = wanted_, settings = settings_] {
    *attached = known ? nbd::Device::Attached{*known, known->reconnect(settings)}
                      : nbd::Device::connect(wanted, settings);
  };
  call_driver(call, [this, attached](const Error* error) {
    if (!*attached) {
      // Somebody else has detached it, and may have given its number to another disk.
      device_ = nbd::Device::find(settings_.backend);
      needs_adjusting_ = false;
      report(error);
      return;
    }
    const bool was_attached = std::exchange(device_, (*attached)->device).has_value();
    server_.serve(std::move((*attached)->socket), offer_, [this] {
      needs_socket_ = true;
      advance();
    });
    if (ready_) read_partitions(was_attached);
  });
}

// Until a device is first opened, the kernel keeps the partitions of the disk that had it before.
void DeviceFrontend::read_partitions(bool was_attached) {
  // One that was attached before has most likely been opened, and may now be waiting for the disk.
  const auto patience = was_attached ? std::optional(std::chrono::seconds(2)) : std::nullopt;
  device_calls_.offload([device = device_, patience] { device->read_partitions(patience); },
                        [this](const Error* error) {
                          // Without a device node, as in some containers, nobody here can use them
                          // either.
                          if (error != nullptr)
                            log::warning("mapping {}: {}", mapping_name_, error->what());
                          if (ready_) std::exchange(ready_, {})(nullptr);
                        });
}

void DeviceFrontend::forget_contents(const std::function<void()>& done) {
  awaiting_partitions_.push_back(done);
  advance();
}

void DeviceFrontend::read_partitions_again() {
  device_calls_.offload(
      [device = device_] {
        if (device) device->read_partitions_again();
      },
      [this, waiters = std::exchange(awaiting_partitions_, {})](const Error* error) {
        if (error != nullptr) log::warning("mapping {}: {}", mapping_name_, error->what());
        for (const auto& done : waiters) done();
      });
}

void DeviceFrontend::withdraw_if_unused(const std::function<void(const std::string&)>& done) {
  if (is_calling_driver_ && awaiting_withdrawal_.empty()) {
    // That call may wait for I/O for as long as an outage lasts, and an unmap must be answered.
    withdrawal_limit_.start(std::chrono::seconds(5));
  }
  awaiting_withdrawal_.push_back(done);
  advance();
}

void DeviceFrontend::try_to_withdraw() {
  const auto usage = std::make_shared<std::string>();
  const auto call = [usage, device = device_, settings = settings_] {
    if (device) *usage = device->disconnect_if_unused(settings);
  };
  call_driver(call,
              [this, usage, waiters = std::exchange(awaiting_withdrawal_, {})](const Error* error) {
                if (error != nullptr) *usage = error->what();
                if (usage->empty()) device_.reset();
                for (const auto& done : waiters) done(*usage);
              });
}

void DeviceFrontend::adjust() {
  call_driver([device = device_, settings = settings_] { device->adjust(settings); },
              [this](const Error* error) { report(error); });
}

void DeviceFrontend::report(const Error* error) {
  if (error == nullptr) return;
  if (ready_) {
    std::exchange(ready_, {})(error);
  } else {
    log::error("mapping {}: {}", mapping_name_, error->what());
  }
}

void DeviceFrontend::stop(Ending ending, std::function<void()> stopped) {
  ending_ = ending;
  ready_ = {};
  stopped_ = std::move(stopped);
  advance();
}

void DeviceFrontend::wind_down(Ending ending) {
  if (ending == Ending::forced_unmap) server_.drop_clients();
  if (ending != Ending::restart && std::exchange(device_, std::nullopt)) {
    const auto call = [backend = settings_.backend] {
      if (const auto device = nbd::Device::find(backend)) device->disconnect();
    };
    call_driver(call, [this](const Error* error) { report(error); });
  } else if (stopped_) {
    server_.shutdown(std::exchange(stopped_, {}));
  }
}

void DeviceFrontend::abandon() {
  // A resize holds the driver's lock until the device's requests end, and no successor could
  // connect to end them. So in that one case they have to fail.
  if (!is_calling_driver_) server_.drop_clients();
}

void DeviceFrontend::call_driver(const std::function<void()>& call, Done done) {
  is_calling_driver_ = true;
  device_calls_.offload(call, [this, done = std::move(done)](const Error* error) {
    done(error);
    is_calling_driver_ = false;
    advance();
  });
}

}  // namespace farblk
