// The commands with which a host learns about its controller and sets it up.
#pragma once

#include "nvme/error_log.h"
#include "nvme/events.h"
#include "nvme/newcomer.h"
#include "nvme/pages.h"

namespace farblk::nvme {

class AdminCommands {
 public:
  struct Setup {
    std::uint16_t controller_id = 0;
    const Applicant& applicant;
    Subsystems& subsystems;
    Queue& queue;
    const ErrorLog& errors;
    Namespace* disk = nullptr;  // Null for a discovery controller.
    const Disk* view = nullptr;
  };
  explicit AdminCommands(const Setup& setup);

  Status prepare(Command& command) const;
  void execute(Command& command);
  void look_for_changes();  // And tell the host of them.

  Events& events() { return events_; }
  std::chrono::milliseconds keep_alive() const { return keep_alive_; }
  std::uint16_t io_queues() const { return io_queues_; }  // As many as the host may have.
  bool has_read_path_log() const { return has_read_path_log_; }

 private:
  using Outcome = std::variant<Status, Page>;

  Outcome identify(const Submission& entry);
  Outcome read_log(const Submission& entry);
  void answer_with(Command& command, const Outcome& outcome, std::uint64_t offset);
  Status set_feature(const Submission& entry);
  std::optional<std::uint32_t> feature(std::uint8_t id) const;
  Geometry geometry() const { return in_blocks(setup_.view->geometry()); }
  Page list_subsystems() const;

  Setup setup_;
  Events events_;
  std::chrono::milliseconds keep_alive_;
  std::uint16_t io_queues_ = kMostIoQueues;
  bool has_read_path_log_ = false, has_changed_size_ = false;
  // As the host has last been told.
  std::uint64_t size_ = 0;
  bool is_preferred_ = false;
  Page subsystems_;
};

}  // namespace farblk::nvme
