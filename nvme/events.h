// The news that a controller has for its host, who leaves a request for it standing.
#pragma once

#include <list>

#include "nvme/queue.h"

namespace farblk::nvme {

class Events {
 public:
  enum class Kind : std::uint8_t { namespace_changed, path_changed, subsystems_changed };

  explicit Events(Queue& admin) : admin_(admin) {}

  static std::uint32_t bit_of(Kind kind);  // In the mask, and in the controller's description.
  std::uint32_t mask() const { return mask_; }
  void set_mask(std::uint32_t mask);

  void take_request(Command& request);
  void drop_request();  // At a reset.
  void raise(Kind kind);
  // After an event, its kind rests until the host has read the log with this id.
  void on_log_read(std::uint8_t log);
  std::uint64_t count_of(Kind kind) const {
    return states_.at(static_cast<std::size_t>(kind)).count;
  }

  // Calls back when a command arrives that the host can only have sent after this call: its next
  // request after an event, or the second of its next two keep-alives.
  void await_echo(std::function<void()> done);
  void on_keep_alive();
  // It has asked for news, or has gone without for two keep-alives.
  bool has_heard_host() const { return request_ != nullptr || events_ != 0 || keep_alives_ >= 2; }

 private:
  struct State {
    bool is_due = false, is_resting = false;
    std::uint64_t count = 0;
  };
  struct Echo {
    std::function<void()> done;
    std::uint64_t events = 0, keep_alives = 0;  // As they were counted at the call.
  };

  void deliver();
  void report_echoes(const std::function<bool(const Echo&)>& has_come);

  Queue& admin_;
  Command* request_ = nullptr;
  std::uint32_t mask_ = 0;
  std::array<State, 3> states_;
  std::uint64_t events_ = 0, keep_alives_ = 0;
  std::list<Echo> echoes_;
};

}  // namespace farblk::nvme
