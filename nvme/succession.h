// Decides when a controller may take its host's writes over from another one.
#pragma once

#include "nvme/controller.h"

namespace farblk::nvme {

using Controllers = std::map<std::uint16_t, std::unique_ptr<Controller>>;

class Succession {
 public:
  using Verdict = Subsystems::Verdict;

  Succession(EventLoop& loop, const Controllers& controllers)
      : loop_(loop), controllers_(controllers) {}

  // See Subsystems::Request. `done` is not called if the controller ends first.
  void confirm(Controller& controller, const Verdict& done);

 private:
  std::vector<Controller*> siblings_of(const Controller& controller) const;
  void outlast(Controller& writer, Controller& controller, const Verdict& done);
  void go_ahead(Controller& controller, const Verdict& done);

  EventLoop& loop_;
  const Controllers& controllers_;
};

}  // namespace farblk::nvme
