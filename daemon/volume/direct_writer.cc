#include "daemon/volume/direct_writer.h"

#include <utility>

#include "block/completer.h"
#include "core/log.h"

namespace farblk {

// One connection's disk. Once it has leave to write, it costs one comparison per request.
class DirectWriter::Gate final : public Disk {
 public:
  Gate(std::shared_ptr<DirectWriter> writer, std::shared_ptr<const Export> offer, SeatRef seat)
      : writer_(std::move(writer)),
        offer_(std::move(offer)),
        seat_(std::move(seat)),
        disk_(seat_->loop, offer_->volume->open(seat_->loop), offer_->meter),
        completer_(seat_->loop),
        drain_check_(seat_->loop, [this] { revoke(); }) {
    seat_->gate = this;
    tell(&DirectWriter::join);
  }

  ~Gate() override {
    seat_->gate = nullptr;
    tell(&DirectWriter::leave);
  }

  Geometry geometry() const override { return disk_.geometry(); }

  void submit(Io& io) override {
    if (may_write_ || !modifies(io.kind)) return disk_.submit(io);
    if (revoked_) return completer_.finish_later(io, EPERM);
    if (waiting_.empty()) tell(&DirectWriter::ask);
    waiting_.push_back(io);
  }

  void on_answer(int error) {
    may_write_ = error == 0;
    while (Io* io = waiting_.pop_front()) {
      may_write_ ? disk_.submit(*io) : completer_.finish_later(*io, error);
    }
  }

  void revoke() {
    on_answer(EPERM);
    revoked_ = true;
    if (disk_.open_modifications() == 0) return tell(&DirectWriter::on_drained);
    drain_check_.start(std::chrono::milliseconds(5));
  }

 private:
  void tell(void (DirectWriter::*event)(const SeatRef&)) {
    writer_->control().post([owner = writer_, seat = seat_, event] { ((*owner).*event)(seat); });
  }

  std::shared_ptr<DirectWriter> writer_;
  std::shared_ptr<const Export> offer_;
  SeatRef seat_;
  MeteredDisk disk_;
  Completer completer_;
  Timer drain_check_;
  List<Io> waiting_;
  bool may_write_ = false, revoked_ = false;
};

DirectWriter::DirectWriter(std::shared_ptr<Volume> volume, bool shared)
    : volume_(std::move(volume)), shared_(shared), owner_(control().random_uuid()) {}

std::shared_ptr<Disk> DirectWriter::open(EventLoop& loop, std::shared_ptr<const Export> offer,
                                         Peer peer) {
  return std::make_shared<Gate>(shared_from_this(), std::move(offer),
                                std::make_shared<Seat>(Seat{loop, std::move(peer)}));
}

void DirectWriter::ask(const SeatRef& seat) {
  if (seat->evicted) return;  // The eviction answers it.
  asking_.push_back(seat);
  if (state_ == State::claimed) answer_all(0);
  if (state_ == State::unclaimed) claim();
}

void DirectWriter::claim() {
  state_ = State::claiming;
  const Claimant claimant{.owner = owner_,
                          .hostname = "NBD client",
                          .address = asking_.front()->peer.address,
                          .session = "nbd"};
  auto evict = [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->evict();
  };
  volume_->claims().acquire(
      {.claimant = claimant, .shared = shared_, .transient = true, .evict = std::move(evict)},
      [self = shared_from_this()](const ClaimResult& result) { self->on_claimed(result); });
}

void DirectWriter::on_claimed(const ClaimResult& result) {
  state_ = result.error == 0 ? State::claimed : State::unclaimed;
  ticket_ = result.ticket;
  if (result.error == 0) return answer_all(0);
  log::warning("an NBD client at {} may not write: {}", asking_.front()->peer.address,
               result.reason);
  answer_all(result.error == EBUSY ? EPERM : result.error);
}

void DirectWriter::answer_all(int error) {
  for (const SeatRef& seat : std::exchange(asking_, {})) {
    seat->loop.post([seat, error] {
      if (seat->gate != nullptr) seat->gate->on_answer(error);
    });
  }
}

void DirectWriter::evict() {
  if (state_ != State::claimed) return;
  state_ = State::evicting;
  // Also those that have not written yet: they may be further connections of the same client.
  draining_ = seats_;
  for (const SeatRef& seat : draining_) {
    seat->evicted = true;
    seat->loop.post([seat] {
      if (seat->gate != nullptr) seat->gate->revoke();
    });
  }
}

void DirectWriter::on_drained(const SeatRef& seat) {
  std::erase(draining_, seat);
  if (state_ == State::evicting && draining_.empty()) let_go();
}

void DirectWriter::leave(const SeatRef& seat) {
  std::erase(seats_, seat);
  on_drained(seat);
  if (state_ == State::claimed && seats_.empty()) let_go();
}

void DirectWriter::let_go() {
  state_ = State::unclaimed;
  volume_->claims().detach(ticket_, true);
  if (!asking_.empty()) claim();
}

}  // namespace farblk
