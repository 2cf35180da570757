#include "daemon/volume/direct_writer.h"

#include <utility>

#include "core/log.h"

namespace farblk {

struct DirectWriter::Connection {
  Connection(std::shared_ptr<DirectWriter> owner, std::shared_ptr<const Export> opened,
             SeatRef place)
      : writer(std::move(owner)),
        offer(std::move(opened)),
        seat(std::move(place)),
        disk(offer->open(seat->loop)) {
    seat->disk = disk.get();
    disk->require_permit([this] { writer->tell(&DirectWriter::ask, seat); });
    writer->tell(&DirectWriter::join, seat);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    seat->disk = nullptr;
    writer->tell(&DirectWriter::leave, seat);
  }

  std::shared_ptr<DirectWriter> writer;
  std::shared_ptr<const Export> offer;
  SeatRef seat;
  std::unique_ptr<GatedDisk> disk;
};

DirectWriter::DirectWriter(std::shared_ptr<Volume> volume, bool shared)
    : volume_(std::move(volume)), shared_(shared), owner_(control().random_uuid()) {}

std::shared_ptr<GatedDisk> DirectWriter::open(EventLoop& loop, std::shared_ptr<const Export> offer,
                                              Peer peer) {
  const auto connection = std::make_shared<Connection>(
      shared_from_this(), std::move(offer), std::make_shared<Seat>(Seat{loop, std::move(peer)}));
  return {connection, connection->disk.get()};
}

void DirectWriter::tell(void (DirectWriter::*event)(const SeatRef&), const SeatRef& seat) {
  control().post([self = shared_from_this(), event, seat] { ((*self).*event)(seat); });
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
  volume_->acquire_claim(
      {.claimant = claimant, .shared = shared_, .transient = true, .evict = std::move(evict)},
      [self = shared_from_this()](const ClaimResult& result) { self->on_claimed(result); });
}

void DirectWriter::on_claimed(const ClaimResult& result) {
  // A writer that has just disconnected still counts for a moment.
  constexpr std::chrono::milliseconds kLeavingWriterPatience{200};
  if (result.error == EBUSY && !std::exchange(has_waited_, true)) {
    return control().after(kLeavingWriterPatience, [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->claim();
    });
  }
  has_waited_ = false;
  state_ = result.error == 0 ? State::claimed : State::unclaimed;
  ticket_ = result.ticket;
  if (result.error == 0) {
    answer_all(0);
    if (seats_.empty()) let_go();  // They all left while the claim was being stored.
    return;
  }
  log::warning("an NBD client at {} may not write: {}", asking_.front()->peer.address,
               result.reason);
  answer_all(result.error == EBUSY ? EPERM : result.error);
}

void DirectWriter::answer_all(int error) {
  for (const SeatRef& seat : std::exchange(asking_, {})) {
    seat->loop.post([seat, error] {
      if (seat->disk == nullptr) return;
      error == 0 ? seat->disk->permit_writes() : seat->disk->deny_permit(error);
    });
  }
}

void DirectWriter::evict() {
  if (state_ != State::claimed) return;
  state_ = State::evicting;
  // Also those that have not written yet: they may be further connections of the same client.
  for (const SeatRef& seat : seats_) {
    seat->evicted = true;
    seat->loop.post([seat] {
      if (seat->disk != nullptr) seat->disk->refuse_writes(EPERM);
    });
  }
  // The next writer must not start while one of theirs is still under way.
  eviction_ = volume_->gate().quiesce(control(), [self = shared_from_this()] {
    self->eviction_.reset();
    self->let_go();
  });
}

void DirectWriter::leave(const SeatRef& seat) {
  std::erase(seats_, seat);
  if (state_ == State::claimed && seats_.empty()) let_go();
}

void DirectWriter::let_go() {
  state_ = State::unclaimed;
  volume_->claims().detach(ticket_, true);
  if (!asking_.empty()) claim();
}

}  // namespace farblk
