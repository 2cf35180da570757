#include "nvme/controller.h"

#include <cstddef>

#include "core/log.h"

namespace farblk::nvme {
namespace {

using namespace std::chrono_literals;

constexpr auto kControllerTick = 500ms;
constexpr auto kKeepAliveSlack = 1s;
constexpr auto kLastWordsTime = 2s;
constexpr auto kLongestSilenceInDiscovery = 120s;

}  // namespace

Controller::Controller(SystemLoop& loop, Setup setup)
    : loop_(loop),
      setup_(std::move(setup)),
      admin_(loop, std::move(setup_.admin), *this),
      commands_({setup_.id, setup_.applicant, setup_.subsystems, admin_, *errors_,
                 setup_.disk.get(), setup_.view.get()}),
      heard_at_(loop.now()),
      tick_(loop, [this] { on_tick(); }) {
  if (setup_.view)
    setup_.view->on_withdrawn = [this] {
      dismiss("the export has changed, or another path or writer has the disk now");
    };
  admin_.accept(setup_.applicant.connect.command_id, setup_.id);
  tick_.start(kControllerTick);
}

// I/O queues.

std::optional<ConnectFailure> Controller::objection_to(const Applicant& io_queue) const {
  const Applicant& own = setup_.applicant;
  const Connect& wanted = io_queue.connect;
  const bool is_same_host =
      io_queue.peer.address == own.peer.address && io_queue.peer.user == own.peer.user &&
      io_queue.peer.identity == own.peer.identity && wanted.host_nqn == own.connect.host_nqn &&
      wanted.host_id == own.connect.host_id;
  if (!is_same_host || wanted.subsystem_nqn != own.connect.subsystem_nqn || !is_open())
    return unknown_controller();
  if (!is_ready()) return ConnectFailure{NVME_SC_CMD_SEQ_ERROR, 0, "its controller is not enabled"};
  if (!setup_.disk || wanted.queue > commands_.io_queues())
    return ConnectFailure::of_field(offsetof(Submission, dword10) + 2, false,
                                    "its controller has no such queue");
  // It may be free as soon as we have seen its last connection close.
  if (io_queues_.contains(wanted.queue))
    return ConnectFailure{NVME_SC_CMD_SEQ_ERROR, 0, "that queue is connected already"};
  return std::nullopt;
}

void Controller::add_io_queue(Newcomer& newcomer, SystemLoop& worker) {
  const Connect& connect = newcomer.applicant().connect;
  const auto queue = std::make_shared<WorkerQueue>(worker);
  io_queues_[connect.queue] = queue;
  has_had_io_queues_ = true;
  queue->start({.queue = newcomer.admit(),
                .connect_id = connect.command_id,
                .controller_id = setup_.id,
                .read_only = setup_.disk->description().read_only,
                .errors = errors_,
                .ended = lifeline_.guard_on(loop_,
                                            [this, id = connect.queue] {
                                              io_queues_.erase(id);
                                              finish_if_done();
                                            })},
               setup_.disk);
}

void Controller::close_io_queues() {
  for (const auto& [id, queue] : io_queues_) queue->close();
}

// The admin queue.

Status Controller::readiness() const {
  return is_ready() ? kSuccess : has_let_go_ ? kSendAgain : kOutOfSequence;
}

Status Controller::prepare(Command& command) {
  const Submission& entry = command.entry;
  if (!is_drained_) heard_at_ = loop_.now();
  if (!entry.is_fabrics()) return is_ready() ? commands_.prepare(command) : readiness();
  const bool is_property = entry.kind() == nvme_fabrics_type_property_get ||
                           entry.kind() == nvme_fabrics_type_property_set;
  return is_property                                 ? kSuccess
         : entry.kind() == nvme_fabrics_type_connect ? kOutOfSequence
                                                     : kInvalidOpcode;
}

void Controller::execute(Command& command) {
  const Submission entry = command.entry;
  // It may have waited for its buffer through a shutdown.
  if (!entry.is_fabrics())
    return is_ready() ? commands_.execute(command) : admin_.answer(command, readiness());
  const bool is_wide = (entry.dword10 & 7) != 0;
  const auto value = property(entry.dword11);
  if (!value || is_wide != (entry.dword11 == NVME_REG_CAP))
    return admin_.answer(command, kInvalidField);
  if (entry.kind() == nvme_fabrics_type_property_get)
    return admin_.answer(command, kSuccess, *value);
  if (entry.dword11 != NVME_REG_CC) return admin_.answer(command, kInvalidField);
  admin_.answer(command, kSuccess);
  configure(entry.dword12);
}

void Controller::on_failure(const Command& command, Status status) {
  errors_->add(0, command.entry, status);
}

std::optional<std::uint64_t> Controller::property(std::uint32_t offset) const {
  constexpr std::uint64_t kContiguousQueues = 1 << 16, kReadyWithin15Seconds = 30 << 24;
  constexpr std::uint64_t kNvmCommands = std::uint64_t{1} << 37;
  const std::uint32_t shutdown = NVME_CC_SHN(configuration_) == 0 ? NVME_CSTS_SHST_NORMAL
                                 : is_drained_                    ? NVME_CSTS_SHST_CMPLT
                                                                  : NVME_CSTS_SHST_OCCUR;
  switch (offset) {
    case NVME_REG_CAP:
      return (kIoQueueSize - 1) | kContiguousQueues | kReadyWithin15Seconds | kNvmCommands;
    case NVME_REG_VS:
      return kVersion;
    case NVME_REG_CC:
      return configuration_;
    case NVME_REG_CSTS:
      return NVME_CC_EN(configuration_) | shutdown << NVME_CSTS_SHST_SHIFT;
    default:
      return std::nullopt;
  }
}

// After a shutdown, a host that wants more has to connect anew.
void Controller::configure(std::uint32_t value) {
  configuration_ = value;
  if (NVME_CC_SHN(value) != 0) return let_go_of_disk(true);
  if (NVME_CC_EN(value) != 0) return;
  close_io_queues();
  commands_.events().drop_request();
}

bool Controller::can_echo() const {
  return commands_.has_read_path_log() && commands_.keep_alive().count() != 0;
}

void Controller::await_echo(std::function<void()> done) {
  commands_.events().await_echo(
      [&loop = loop_, guarded = while_open(std::move(done))] { loop.post(guarded); });
}

std::function<void()> Controller::while_open(std::function<void()> work) {
  return lifeline_.guard([this, work = std::move(work)] {
    if (!has_let_go_) work();
  });
}

void Controller::on_tick() {
  tick_.start(kControllerTick);
  if (is_drained_ && loop_.has_passed(kLastWordsTime, heard_at_)) return close();
  std::chrono::milliseconds limit = commands_.keep_alive();
  if (!setup_.disk && (limit.count() == 0 || limit > kLongestSilenceInDiscovery))
    limit = kLongestSilenceInDiscovery;
  if (limit.count() != 0 && loop_.has_passed(limit + kKeepAliveSlack, heard_at_))
    return close("it has fallen silent");
  if (is_ready()) commands_.look_for_changes();
}

// The end.

void Controller::dismiss(std::string_view why) {
  if (!why.empty() && setup_.disk && !has_let_go_)
    log::info("dropping {} from export '{}': {}", admin_.label(),
              setup_.disk->description().export_name, why);
  let_go_of_disk(false);
}

void Controller::close(std::string_view why) {
  admin_.close();
  tick_.cancel();
  dismiss(why);
  finish_if_done();
}

void Controller::let_go_of_disk(bool host_leaves) {
  if (std::exchange(has_let_go_, true)) return;
  close_io_queues();
  const auto drained = lifeline_.guard([this] {
    is_drained_ = true;
    heard_at_ = loop_.now();
    finish_if_done();
  });
  if (!setup_.disk) return drained();
  setup_.view->on_withdrawn = nullptr;
  loop_.dispose(std::move(setup_.view));
  setup_.disk->close(host_leaves, drained);
}

void Controller::finish_if_done() {
  if (!is_open() && is_drained_ && io_queues_.empty() && setup_.ended)
    loop_.post(std::exchange(setup_.ended, {}));
}

}  // namespace farblk::nvme
