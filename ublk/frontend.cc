#include "ublk/frontend.h"

#include "block/sectors.h"
#include "core/log.h"
#include "core/text.h"
#include "ublk/control.h"

namespace farblk {

namespace {

struct Prepared {
  std::optional<ublk::Device> device;
  bool is_new = false;
  Fd channel;
};

}  // namespace

UblkFrontend::UblkFrontend(SystemLoop& loop, const FrontendOptions& options)
    : DriverFrontend(loop, options.mapping_name),
      loop_(loop),
      token_(ublk::Device::token_for(options.owner)),
      wanted_(ublk::Device::parse(options.address)) {
  if (!wanted_ && options.address != "ublk") {
    throw Error(EINVAL, "cannot attach " + printable(options.address),
                "that is not a ublk block device", "use /dev/ublkbN or ublk");
  }
  ublk::Control().features();
  device_ = ublk::Device::find(token_);
  if (device_ && wanted_ && device_->number() != *wanted_) {
    throw Error(EEXIST, "cannot attach " + printable(options.address),
                "this mapping is still attached as " + device_->path(), "use that, or ublk");
  }
}

void UblkFrontend::connect() { stage_ == Stage::unconnected ? open_queues() : go_live(); }

void UblkFrontend::open_queues() {
  const auto prepared = std::make_shared<Prepared>(Prepared{.device = device_});
  const auto call = [prepared, wanted = wanted_, token = token_, geometry = offer().geometry,
                     queues = 1 + offer().further_loops.size()] {
    auto& [device, is_new, channel] = *prepared;
    if (const auto info = device ? device->info() : std::nullopt;
        info && info->state != ublk::State::dead) {
      device->begin_recovery();
    } else {
      // A predecessor died before it had started the device, or while it was removing it.
      if (device) std::exchange(device, std::nullopt)->remove();
      device = ublk::Device::add(wanted, token, geometry, queues);
      is_new = true;
    }
    channel = device->open_channel();
  };
  call_driver(call, [this, prepared](const Error* error) {
    device_ = prepared->device;
    is_new_ = prepared->is_new;
    if (error != nullptr) return report(error);
    stage_ = Stage::fetching;
    if (device_->queues() <= offer().further_loops.size()) {
      log::warning("mapping {}: {} has only {} queues: {}", mapping_name(), device_->path(),
                   device_->queues(),
                   is_new_ ? "one for each CPU" : "unmap it and map it again for more");
    }
    try {
      queues_.emplace(loop_, *device_, std::exchange(prepared->channel, {}), offer(),
                      ublk::Queue::Events{.fetching = [this] { connect_again(); },
                                          .lost = [this](const Error& why) { on_lost(why); }});
    } catch (const Error& failure) {
      report(&failure);
    }
  });
}

void UblkFrontend::go_live() {
  stage_ = Stage::going_live;
  const auto call = [device = *device_, is_new = is_new_, name = mapping_name()] {
    is_new ? device.start() : device.end_recovery();
    device.publish(name);
  };
  call_driver(call, [this](const Error* error) {
    if (error != nullptr) return report(error);
    stage_ = Stage::live;
    is_new_ = false;
    announce();
    resized(offer().geometry);  // The disk may have grown while nobody served it.
  });
}

void UblkFrontend::adjust() {
  if (stage_ != Stage::live) return;
  call_driver(
      [device = *device_, size = size_in_whole_sectors(offer().geometry)] { device.resize(size); },
      [this](const Error* error) {
        problem_ = error != nullptr ? error->what() : "";
        report(error);
      });
}

void UblkFrontend::on_lost(const Error& error) {
  if (is_leaving_) return;
  problem_ = error.what();
  report(&error);
}

void UblkFrontend::withdraw(std::function<void(const std::string&)> done) {
  const auto usage = std::make_shared<std::string>();
  // A thread that waits for a read in an outage would keep this process from ending.
  const bool may_read = stage_ == Stage::live && offer().is_reachable();
  is_leaving_ = true;
  const auto call = [usage, device = device_, may_read] {
    if (device) *usage = device->remove_if_unused(may_read);
  };
  call_driver(call, [this, usage, done = std::move(done)](const Error* error) {
    if (error != nullptr) *usage = error->what();
    is_leaving_ = usage->empty();
    if (usage->empty()) device_.reset();
    done(*usage);
  });
}

void UblkFrontend::wind_down(Ending ending) {
  const bool stays = ending == Ending::restart && !is_new_;
  if (!stays && device_) {
    fail_requests();
    return call_driver([device = *std::exchange(device_, std::nullopt)] { device.remove(); },
                       [this](const Error* error) { report(error); });
  }
  auto stopped = take_stopped();
  if (!stopped) return;
  if (!queues_) return loop_.post(std::move(stopped));
  if (!device_) queues_->close_channel();
  queues_->close(std::move(stopped));
}

void UblkFrontend::fail_requests() {
  is_leaving_ = true;
  if (queues_) queues_->fail_everything();
}

void UblkFrontend::abandon() {
  if (!queues_) return;
  // The start of a device reads its partitions under the driver's lock, which a successor would
  // need.
  is_new_ ? queues_->fail_everything() : queues_->hold();
}

}  // namespace farblk
