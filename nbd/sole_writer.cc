#include "nbd/sole_writer.h"

#include "core/log.h"

namespace farblk::nbd {

std::string writer_name(const Peer& peer) {
  return peer.identity.empty() ? peer.address : fmt::format("{} ({})", peer.address, peer.identity);
}

class SoleWriter::Seat {
 public:
  Seat(EventLoop& loop, std::shared_ptr<SoleWriter> owner, std::shared_ptr<GatedDisk> view,
       std::string name)
      : owner_(std::move(owner)),
        view_(std::move(view)),
        name_(std::move(name)),
        ask_(loop, [this] { ask(); }) {
    owner_->join(name_);
    view_->require_permit([this] { ask_.start({}); });
  }
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;
  ~Seat() { owner_->leave(name_); }

  GatedDisk* view() const { return view_.get(); }

 private:
  void ask() {
    // A writer that has just disconnected still counts for a moment.
    constexpr std::chrono::milliseconds kLeavingWriterPatience{200};
    const std::string holder = owner_->claim(name_);
    if (holder == name_) return view_->permit_writes();
    has_waited_ = !has_waited_;
    if (has_waited_) return ask_.start(kLeavingWriterPatience);
    log::warning("mapping {}: the NBD client at {} may not write: the one at {} is writing",
                 owner_->mapping_name_, name_, holder);
    view_->deny_permit(EPERM);
  }

  std::shared_ptr<SoleWriter> owner_;
  std::shared_ptr<GatedDisk> view_;
  std::string name_;
  bool has_waited_ = false;
  Timer ask_;
};

std::shared_ptr<GatedDisk> SoleWriter::guard(EventLoop& loop, std::shared_ptr<GatedDisk> view,
                                             const Peer& peer) {
  const auto seat =
      std::make_shared<Seat>(loop, shared_from_this(), std::move(view), writer_name(peer));
  return {seat, seat->view()};
}

void SoleWriter::join(const std::string& name) {
  const std::lock_guard lock(mutex_);
  ++connections_[name];
}

std::string SoleWriter::claim(const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (holder_.empty()) holder_ = name;
  return holder_;
}

void SoleWriter::leave(const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (--connections_[name] != 0) return;
  connections_.erase(name);
  if (holder_ == name) holder_.clear();
}

}  // namespace farblk::nbd
