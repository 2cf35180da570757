// One path of a host to a subsystem: an admin queue, and the I/O queues that have joined it.
#pragma once

#include <map>

#include "nvme/admin_commands.h"
#include "nvme/worker_queue.h"

namespace farblk::nvme {

// Belongs to the server's loop, so that it answers whatever its disk does.
class Controller final : private Queue::Executor {
 public:
  struct Setup {
    std::uint16_t id = 0;
    Applicant applicant;
    Queue::Setup admin;
    Subsystems& subsystems;
    std::shared_ptr<Namespace> disk;  // Both are null for a discovery controller.
    std::shared_ptr<GatedDisk> view;
    // It is closed, and has let go of its disk. It is called from the loop, and may destroy it.
    std::function<void()> ended;
  };
  Controller(SystemLoop& loop, Setup setup);

  const Applicant& applicant() const { return setup_.applicant; }
  const Namespace* disk() const { return setup_.disk.get(); }
  bool is_open() const { return admin_.is_open(); }
  bool has_disk() const { return setup_.disk && !has_let_go_; }
  bool has_had_io_queues() const { return has_had_io_queues_; }
  const std::map<std::uint16_t, std::shared_ptr<WorkerQueue>>& io_queues() const {
    return io_queues_;
  }

  std::optional<ConnectFailure> objection_to(const Applicant& io_queue) const;
  void add_io_queue(Newcomer& newcomer, SystemLoop& worker);

  // Whether the host knows which path to prefer, and will answer await_echo() sooner or later.
  bool can_echo() const;
  bool is_starting_up() { return can_echo() && !commands_.events().has_heard_host(); }
  // See Events. `done` is called from the loop, and not at all once the controller is closed.
  void await_echo(std::function<void()> done);
  std::function<void()> while_open(
      std::function<void()> work);  // Otherwise the result does nothing.
  // Ends its I/O at once, but answers on the admin queue for a moment longer. Linux may just be
  // resetting it, and would then wait a minute for an answer, although the connection has closed.
  void dismiss(std::string_view why);
  void close(std::string_view why = {});

 private:
  Status prepare(Command& command) override;
  void execute(Command& command) override;
  void on_failure(const Command& command, Status status) override;
  void on_closed() override { close(); }

  bool is_ready() const { return NVME_CC_EN(configuration_) != 0 && !has_let_go_; }
  Status readiness() const;
  std::optional<std::uint64_t> property(std::uint32_t offset) const;
  void configure(std::uint32_t value);
  void close_io_queues();
  void let_go_of_disk(bool host_leaves);
  void finish_if_done();
  void on_tick();

  SystemLoop& loop_;
  Setup setup_;
  std::shared_ptr<ErrorLog> errors_ = std::make_shared<ErrorLog>();
  Queue admin_;
  AdminCommands commands_;
  std::uint32_t configuration_ = 0;
  bool has_let_go_ = false, is_drained_ = false, has_had_io_queues_ = false;
  std::map<std::uint16_t, std::shared_ptr<WorkerQueue>> io_queues_;
  TimePoint heard_at_;
  Timer tick_;
  Lifeline lifeline_;
};

}  // namespace farblk::nvme
