#include "nbd/device_frontend.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

// Even a mapping that fails fast in an outage must be able to restart.
std::chrono::seconds patience_for(std::chrono::milliseconds outage_limit) {
  return std::clamp<std::chrono::seconds>(std::chrono::floor<std::chrono::seconds>(outage_limit),
                                          std::chrono::seconds(30), std::chrono::years(10));
}

std::optional<nbd::Device> parse_wanted_device(const std::string& text) {
  const auto device = nbd::Device::parse(text);
  if (!device && text != "auto") {
    throw Error(EINVAL, "cannot attach " + printable(text),
                "that is not a device that farblk can make",
                "use /dev/nbdN or auto, or /dev/ublkbN or ublk");
  }
  return device;
}

}  // namespace

DeviceFrontend::DeviceFrontend(SystemLoop& loop, const FrontendOptions& options)
    : DriverFrontend(loop, options.mapping_name),
      // With the owner in it, only a process that holds the mapping's evidence takes over the
      // device and what the kernel has cached of it. The name is for udev.
      backend_("farblk:" + to_hex(options.owner) + ":" + options.mapping_name),
      patience_(patience_for(options.outage_limit)),
      wanted_(parse_wanted_device(options.address)),
      server_(loop, *this) {
  nbd::Device::check_support();
  device_ = nbd::Device::find(backend_);
  if (device_ && wanted_ && device_ != wanted_) {
    throw Error(EEXIST, "cannot attach " + wanted_->path(),
                "this mapping is still attached as " + device_->path(), "use that, or auto");
  }
}

void DeviceFrontend::connect() {
  const auto attached = std::make_shared<std::optional<nbd::Device::Attached>>();
  const auto call = [attached, known = device_, wanted = wanted_, settings = settings()] {
    *attached = known ? nbd::Device::Attached{*known, known->reconnect(settings)}
                      : nbd::Device::connect(wanted, settings);
  };
  call_driver(call, [this, attached](const Error* error) {
    is_connected_ = attached->has_value();
    if (!is_connected_) {
      // Somebody else has detached it, and may have given its number to another disk.
      device_ = nbd::Device::find(backend_);
      report(error);
      return;
    }
    const bool was_attached = std::exchange(device_, (*attached)->device).has_value();
    server_.serve(std::move((*attached)->socket), offer(), [this] { connect_again(); });
    if (is_starting()) read_partitions(was_attached);
  });
}

// Until a device is first opened, the kernel keeps the partitions of the disk that had it before.
void DeviceFrontend::read_partitions(bool was_attached) {
  // One that was attached before has most likely been opened, and may now be waiting for the disk.
  const auto patience = was_attached ? std::optional(std::chrono::seconds(2)) : std::nullopt;
  device_calls().offload([device = device_, patience] { device->read_partitions(patience); },
                         [this](const Error* error) {
                           // Without a device node, as in some containers, nobody here can use them
                           // either.
                           if (error != nullptr)
                             log::warning("mapping {}: {}", mapping_name(), error->what());
                           announce();
                         });
}

void DeviceFrontend::withdraw(std::function<void(const std::string&)> done) {
  const auto usage = std::make_shared<std::string>();
  const auto call = [usage, device = device_, settings = settings()] {
    if (device) *usage = device->disconnect_if_unused(settings);
  };
  call_driver(call, [this, usage, done = std::move(done)](const Error* error) {
    if (error != nullptr) *usage = error->what();
    if (usage->empty()) device_.reset();
    done(*usage);
  });
}

void DeviceFrontend::adjust() {
  if (!is_connected_) return;
  call_driver([device = device_, settings = settings()] { device->adjust(settings); },
              [this](const Error* error) { report(error); });
}

void DeviceFrontend::wind_down(Ending ending) {
  if (ending == Ending::forced_unmap) fail_requests();  // A call may have connected anew.
  if (ending != Ending::restart && std::exchange(device_, std::nullopt)) {
    const auto call = [backend = backend_] {
      if (const auto device = nbd::Device::find(backend)) device->disconnect();
    };
    call_driver(call, [this](const Error* error) { report(error); });
  } else if (auto stopped = take_stopped()) {
    server_.shutdown(std::move(stopped));
  }
}

void DeviceFrontend::abandon() {
  // A resize holds the driver's lock until the device's requests end, and no successor could
  // connect to end them. So in that one case they have to fail.
  if (!is_calling_driver()) server_.drop_clients();
}

}  // namespace farblk
