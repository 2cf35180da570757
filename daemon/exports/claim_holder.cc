#include "daemon/exports/claim_holder.h"

namespace farblk {

std::uint64_t ClaimHolder::join(std::function<void(Loss)> on_loss) {
  members_.emplace(++members_joined_, std::move(on_loss));
  return members_joined_;
}

void ClaimHolder::leave(std::uint64_t member, bool gives_up) {
  members_.erase(member);
  gives_up_ = gives_up && !is_kept_;
  let_go_if_unused();
}

void ClaimHolder::let_go_if_unused() {
  if (members_.empty()) volume_->claims().detach(std::exchange(granted_.ticket, 0), gives_up_);
}

void ClaimHolder::acquire(ClaimRequest request, Claims::Answer answer) {
  if (is_lost_ || members_.empty())
    return answer({Denial{Denial::Kind::held_by_another, "its claim has ended"}});
  const bool has_asked = granted_.ticket != 0 || !asking_.expired();
  const bool joins_sharers =
      request.shared && granted_.ticket != 0 && request.generation == granted_.generation;
  if (has_asked && request.generation && request.generation != resumed_generation_ &&
      !joins_sharers)
    return answer({Denial{Denial::Kind::cannot_resume, "it has had another writer meanwhile"}});
  if (granted_.ticket != 0) return answer(granted_);
  if (const auto others = asking_.lock()) return others->push_back(std::move(answer));
  const auto answers = std::make_shared<Answers>(1, std::move(answer));
  asking_ = answers;
  resumed_generation_ = request.generation;
  if (request.generation) owner_ = request.claimant.owner;
  if (request.transient) request.claimant.owner = owner_;
  request.has_gone = [this, watch = lifeline_.watch()] {
    return !watch.holds() || members_.empty();
  };
  request.evict = lifeline_.guard([this] { lose(Loss::evicted); });
  // A transient writer cannot come back by itself, so it keeps what it can: its reads.
  if (!request.transient) request.withdraw = lifeline_.guard([this] { lose(Loss::withdrawn); });
  ask(request, answers, request.transient || request.is_host);
}

bool ClaimHolder::keep(Keepsake& keepsake) {
  if (granted_.ticket == 0) return !is_lost_;
  const auto generation = volume_->claims().make_lasting(granted_.ticket);
  if (!generation) return false;
  is_kept_ = true;
  keepsake.owner = owner_;
  keepsake.expected.generation = *generation;
  keepsake.expected.has_unflushed_writes = true;  // The last flush is still to come, and may fail.
  return true;
}

void ClaimHolder::ask(const ClaimRequest& request, const std::shared_ptr<Answers>& answers,
                      bool may_wait) {
  // A writer that has just disconnected still counts for a moment.
  static constexpr std::chrono::milliseconds kLeavingWriterPatience{200};
  volume_->acquire_claim(request, [this, self = shared_from_this(), request, answers,
                                   may_wait](const ClaimResult& result) {
    if (may_wait && result.denial && result.denial->kind == Denial::Kind::held_by_another)
      return control_.after(kLeavingWriterPatience, lifeline_.guard([this, request, answers] {
        ask(request, answers, false);
      }));
    granted_ = result;
    asking_.reset();
    for (const Claims::Answer& answer : *answers) answer(result);
    let_go_if_unused();  // They may all have left while the claim was being stored.
  });
}

// Those that have not written yet hear it too: they may be further connections of the same client.
void ClaimHolder::lose(Loss loss) {
  is_lost_ = true;
  for (const auto& [member, on_loss] : members_) on_loss(loss);
}

}  // namespace farblk
