#pragma once

#include "transport/link.h"

namespace farblk {

// A kernel server has no fence, but its answer to a connection in a dead path's name, from a live
// path's address, tells whether the dead one has drained.
class KernelProbe final : ClientLinkEvents {
 public:
  using Dial = std::function<std::unique_ptr<ClientLink>(ClientLinkEvents&)>;

  // `drained` is called only on proof. Throws what `dial` throws.
  KernelProbe(const Dial& dial, std::function<void()> drained)
      : drained_(std::move(drained)), link_(dial(*this)) {}

  bool has_ended() const { return ended_; }
  void close() { end(false); }

 private:
  void end(bool proven) {
    ended_ = true;
    link_->close();
    if (proven) drained_();
  }

  void on_connected(const Welcome& /*welcome*/) override { end(true); }
  void on_refused(const Refusal& refusal) override {
    // "This address pair is taken" is checked only for a path that the server does not know.
    end(refusal.code == RefusalCode::name_in_use || refusal.code == RefusalCode::unknown_session);
  }
  void on_failed(const Error& /*error*/) override { end(false); }
  void on_resolved() override {}
  void on_response(const LinkResponse& /*response*/) override {}
  void on_heartbeat_answered() override {}
  void on_control(ConstBytes /*message*/) override {}

  bool ended_ = false;
  std::function<void()> drained_;
  std::unique_ptr<ClientLink> link_;
};

}  // namespace farblk
