#include "transport/rdma/device.h"

#include <fmt/format.h>

#include "core/log.h"

namespace farblk::rdma {

void Alarm::raise(const Error& cause) {
  const std::lock_guard lock(mutex_);
  if (cause_) return;
  cause_ = cause;
  if (bell_) bell_();
}

std::optional<Error> Alarm::cause() const {
  const std::lock_guard lock(mutex_);
  return cause_;
}

void Alarm::set_bell(std::function<void()> bell) {
  const std::lock_guard lock(mutex_);
  bell_ = std::move(bell);
  if (cause_ && bell_) bell_();
}

std::shared_ptr<Device> Device::share(const void* key,
                                      const std::function<std::shared_ptr<Device>()>& make) {
  struct Known {
    std::mutex mutex;  // Its own, so that an adapter that hangs holds up no other.
    std::weak_ptr<Device> device;
  };
  struct Shared {
    std::mutex mutex;
    std::map<const void*, Known> devices;
  };
  static auto* const shared = new Shared;  // Never destroyed: helpers may run while we exit.
  std::unique_lock lookup(shared->mutex);
  Known& known = shared->devices[key];
  lookup.unlock();

  const std::lock_guard lock(known.mutex);
  std::shared_ptr<Device> device = known.device.lock();
  if (!device || device->has_failed_) known.device = device = make();
  return device;
}

std::shared_ptr<Device> Device::borrow(ibv_context* context) {
  return share(context, [&] { return std::make_shared<Device>(context, nullptr); });
}

std::shared_ptr<Device> Device::open(const std::string& name) {
  const DeviceList devices;
  for (ibv_device* entry : devices.all()) {
    if (name != ibv_get_device_name(entry)) continue;
    return share(entry, [&] {
      ibv_context* context = made(ibv_open_device(entry), "cannot open " + name);
      return std::make_shared<Device>(context, OpenDevice(context));
    });
  }
  throw Error(ENODEV, "cannot open " + name);
}

Device::Device(ibv_context* context, OpenDevice owned)
    : owned_(std::move(owned)), context_(context), name_(ibv_get_device_name(context->device)) {
  if (context->device->transport_type == IBV_TRANSPORT_IWARP) {
    throw Error(EOPNOTSUPP, "cannot use " + name_,
                "iWARP lacks some of the immediate data that RTRS is built on",
                "use InfiniBand, RoCE or tcp://");
  }
  if (const int code = ibv_query_device(context, &attributes_)) {
    throw verbs_error(code, "cannot query " + name_);
  }
  make_nonblocking(context->async_fd);
}

void Device::watch_port(std::uint8_t number, const std::shared_ptr<Alarm>& alarm) {
  read_events();  // Those from while nobody was reading are not this path's.
  const std::lock_guard lock(mutex_);
  std::erase_if(alarms_, [](const auto& entry) { return entry.second.expired(); });
  alarms_.emplace_back(number, alarm);
}

void Device::watch_queues(const void* context, const std::shared_ptr<Alarm>& alarm) {
  const std::lock_guard lock(mutex_);
  std::erase_if(queue_alarms_, [](const auto& entry) { return entry.second.expired(); });
  queue_alarms_[context] = alarm;
}

void Device::read_events() {
  const std::lock_guard lock(mutex_);
  ibv_async_event event{};
  while (ibv_get_async_event(context_, &event) == 0) {
    on_event(event);
    ibv_ack_async_event(&event);  // Until now, the queue that it names cannot be destroyed.
  }
  if (errno == EAGAIN || errno == EINTR) return;
  has_failed_ = true;
  raise_alarms({}, Error(ENODEV, kConnectionEnded, name_ + " was removed"));
}

void Device::on_event(const ibv_async_event& event) {
  const char* what = ibv_event_type_str(event.event_type);
  switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:  // A peer can cause these at will, so the path does the logging.
      on_queue_event(event.element.qp->qp_context, event.event_type);
      break;
    case IBV_EVENT_CQ_ERR:
      log::error("RDMA device {}: a completion queue has overrun", name_);
      on_queue_event(event.element.cq->cq_context, event.event_type);
      break;
    case IBV_EVENT_DEVICE_FATAL:
      log::error("RDMA device {} has failed or was removed; see the kernel's log", name_);
      has_failed_ = true;
      raise_alarms({}, Error(ENODEV, kConnectionEnded, name_ + " has failed"));
      break;
    case IBV_EVENT_PORT_ERR:
      log::warning("RDMA device {}: port {} is down", name_, event.element.port_num);
      raise_alarms(event.element.port_num,
                   Error(ENETDOWN, kConnectionEnded,
                         fmt::format("port {} of {} went down", event.element.port_num, name_)));
      break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_SM_CHANGE:
      log::info("RDMA device {}, port {}: {}", name_, event.element.port_num, what);
      break;
    default:
      log::debug("RDMA device {}: {}", name_, what);
  }
}

// The connection manager gives a whole process one context, so a program that uses RDMA by itself
// beside the library has queues in it too.
void Device::on_queue_event(const void* context, ibv_event_type type) {
  const std::string report = fmt::format("{} reports: {}", name_, ibv_event_type_str(type));
  const auto found = queue_alarms_.find(context);
  if (found == queue_alarms_.end()) {
    log::warning("RDMA device {}, on a queue that is not farblk's", report);
  } else if (const auto alarm = found->second.lock()) {
    alarm->raise(Error(EIO, kConnectionEnded, report));
  }
}

void Device::raise_alarms(std::optional<int> port, const Error& cause) {
  for (const auto& [number, weak] : alarms_) {
    const auto alarm = weak.lock();
    if (alarm && (!port || (port == number && !alarm->ignores_port))) alarm->raise(cause);
  }
}

}  // namespace farblk::rdma
