#include "nvme/succession.h"

#include "core/log.h"

namespace farblk::nvme {
namespace {

constexpr std::chrono::milliseconds kPatienceWithStart{50}, kPatienceWithWriter{500};

}  // namespace

std::vector<Controller*> Succession::siblings_of(const Controller& controller) const {
  const Connect& own = controller.applicant().connect;
  std::vector<Controller*> siblings;
  for (const auto& [id, other] : controllers_) {
    const Connect& theirs = other->applicant().connect;
    if (other.get() != &controller && other->has_disk() && theirs.host_nqn == own.host_nqn &&
        theirs.host_id == own.host_id && theirs.subsystem_nqn == own.subsystem_nqn) {
      siblings.push_back(other.get());
    }
  }
  return siblings;
}

void Succession::confirm(Controller& controller, const Verdict& done) {
  // Linux sends its leftover writes while it reconnects, and waits for them before it asks for
  // news.
  if (controller.is_starting_up()) {
    return loop_.after(kPatienceWithStart, controller.while_open([this, &controller, done] {
      controller.is_starting_up() ? done(false) : confirm(controller, done);
    }));
  }
  for (Controller* other : siblings_of(controller)) {
    const bool is_elsewhere =
        other->applicant().peer.address != controller.applicant().peer.address;
    if (is_elsewhere && other->disk()->is_writer() && other->can_echo())
      return outlast(*other, controller, done);
  }
  go_ahead(controller, done);
}

// A host leaves its preferred path only when that has failed. So if the writer still answers, this
// is likely another machine with the same name, as after a virtual machine was cloned.
void Succession::outlast(Controller& writer, Controller& controller, const Verdict& done) {
  const auto has_answered = std::make_shared<bool>(false);
  writer.await_echo([has_answered] { *has_answered = true; });
  loop_.after(kPatienceWithWriter, controller.while_open([this, &controller, done, has_answered,
                                                          address =
                                                              writer.applicant().peer.address] {
    if (!*has_answered) return go_ahead(controller, done);
    log::warning(
        "{} may not write yet: a host of the same name writes from {}; if that is another machine, "
        "give each its own /etc/nvme/hostnqn and hostid",
        describe_host(controller.applicant().peer), address);
    done(false);
  }));
}

// Where a host cannot be asked, we cannot tell a ghost on one of its paths from a new write. So
// only one of them stays open.
void Succession::go_ahead(Controller& controller, const Verdict& done) {
  for (Controller* other : siblings_of(controller)) {
    if (other->has_had_io_queues() && !other->can_echo())
      other->dismiss("it writes on another path now");
  }
  // Without its queues, the host is resetting it, and has sent the writes elsewhere.
  const auto answer = [&controller, done] { done(!controller.io_queues().empty()); };
  controller.can_echo() ? controller.await_echo(answer) : answer();
}

}  // namespace farblk::nvme
