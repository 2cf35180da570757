// An open adapter, which paths share, and what it reports outside of any completion: a port that
// goes down, a queue that breaks, or its own failure.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/rdma/verbs.h"

namespace farblk::rdma {

// Tells one path that an event has hit it. All calls may come from any thread.
class Alarm {
 public:
  void raise(const Error& cause);  // Only the first counts.
  std::optional<Error> cause() const;
  // `bell` is called once it is raised, and never after it has been replaced.
  void set_bell(std::function<void()> bell);

  std::atomic<bool> ignores_port = false;  // The path sits out a port that goes down.

 private:
  mutable std::mutex mutex_;
  std::optional<Error> cause_;
  std::function<void()> bell_;
};

// All calls may come from any thread.
class Device {
 public:
  // For a context that the connection manager owns, and keeps open while one of its ids uses it.
  static std::shared_ptr<Device> borrow(ibv_context* context);
  static std::shared_ptr<Device> open(const std::string& name);

  Device(ibv_context* context, OpenDevice owned);

  ibv_context* context() const { return context_; }
  const std::string& name() const { return name_; }
  const ibv_device_attr& attributes() const { return attributes_; }

  void watch_port(std::uint8_t number, const std::shared_ptr<Alarm>& alarm);
  // For the queues that were made with this as their context.
  void watch_queues(const void* context, const std::shared_ptr<Alarm>& alarm);
  // Logs the events that wait, and raises the alarms of the paths that they hit. Each event goes to
  // only one reader, so whoever sees context()->async_fd ready reads for all.
  void read_events();

 private:
  static std::shared_ptr<Device> share(const void* key,
                                       const std::function<std::shared_ptr<Device>()>& make);
  void on_event(const ibv_async_event& event);
  void on_queue_event(const void* context, ibv_event_type type);
  void raise_alarms(std::optional<int> port, const Error& cause);

  OpenDevice owned_;
  ibv_context* context_;
  std::string name_;
  ibv_device_attr attributes_{};
  std::mutex mutex_;
  std::vector<std::pair<std::uint8_t, std::weak_ptr<Alarm>>> alarms_;
  std::map<const void*, std::weak_ptr<Alarm>> queue_alarms_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace farblk::rdma
