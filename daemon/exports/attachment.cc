#include "daemon/exports/attachment.h"

#include <algorithm>

#include "core/log.h"
#include "core/loop/join.h"

namespace farblk {

struct Attachment::View {
  View(std::shared_ptr<Attachment> owner, EventLoop& own_loop, User its_user,
       std::unique_ptr<GatedDisk> opened)
      : attachment(std::move(owner)),
        loop(own_loop),
        user(std::move(its_user)),
        disk(std::move(opened)) {}
  ~View() {
    disk.reset();
    attachment->on_view_dropped(*this);
  }

  std::shared_ptr<Attachment> attachment;
  EventLoop& loop;
  User user;
  std::unique_ptr<GatedDisk> disk;
  bool may_write = true;  // Under the attachment's mutex.
  Lifeline lifeline;
};

Attachment::Attachment(EventLoop& control, std::shared_ptr<const Export> exported, Intent intent,
                       Terms terms, Admission admission, std::vector<Baseline> baselines)
    : control_(control),
      exported_(std::move(exported)),
      intent_(std::move(intent)),
      terms_(std::move(terms)),
      baselines_(std::move(baselines)),
      reported_size_(terms_.geometry.size),
      admission_(std::move(admission)) {}

// An export's last reference must go on the control loop.
Attachment::~Attachment() {
  ending_ = News::closed;
  settle();
  control_.post([last_reference = std::move(exported_), tenure = std::move(tenure_)] {});
}

// The claim.

void Attachment::join(std::shared_ptr<ClaimHolder> holder, ClaimRequest request) {
  claim_request_ = std::move(request);
  holder_ = std::move(holder);
  // Not a guard: the last reference may be going on another thread just then.
  member_ = holder_->join([weak = weak_from_this()](ClaimHolder::Loss loss) {
    if (const auto self = weak.lock())
      self->end(loss == ClaimHolder::Loss::evicted ? News::evicted : News::withdrawn);
  });
}

void Attachment::claim(const std::function<void(const std::optional<Denial>&)>& done) {
  holder_->acquire(claim_request_, [this, done](const ClaimResult& result) {
    terms_.generation = result.generation;
    terms_.allows_replay &= result.is_sole_writer;
    terms_.writes_are_durable |= result.writes_through;
    owes_flush_ = claim_request_.replays || result.writes_through;
    // Not on the client's word alone.
    replays_for_free_ = claim_request_.replays && result.had_lost_writes;
    done(result.denial);
  });
}

void Attachment::begin_tenure(Standstills& standstills, const Done& stored) {
  const std::weak_ptr<Attachment> weak = weak_from_this();
  const auto revoke = [weak](const std::function<void(bool)>& answer) {
    if (const auto self = weak.lock()) self->revoke_idle_permits(answer);
  };
  const auto evict = [weak] {
    if (const auto self = weak.lock()) self->end(News::evicted);
  };
  claim_request_.claimant = intent_.claimant;
  tenure_ = std::make_shared<HostTenure>(
      standstills, HostTenure::Setup{exported_, intent_.host.value_or(HostIntent()), claim_request_,
                                     holder_, revoke, evict});
  tenure_->enter_in_record(stored);
}

void Attachment::revoke_idle_permits(const std::function<void(bool)>& answer) {
  const auto are_all_idle = std::make_shared<std::atomic<bool>>(true);
  const std::lock_guard lock(mutex_);
  post_to_views(
      [are_all_idle](View& view) {
        if (!view.disk->revoke_idle_permit()) *are_all_idle = false;
      },
      [&control = control_, are_all_idle, answer] {
        control.post([are_all_idle, answer] { answer(*are_all_idle); });
      });
}

void Attachment::ask_for_permit(View& view) {
  const auto answer = view.lifeline.guard_on(view.loop, [&view](int error) {
    error == 0 ? view.disk->permit_writes() : view.disk->deny_permit(error);
  });
  const std::lock_guard lock(mutex_);
  if (!holder_) return answer(EPERM);
  if (tenure_) return control_.post([tenure = tenure_, answer] { tenure->ask_for_permit(answer); });
  control_.post([holder = holder_, request = claim_request_, answer] {
    holder->acquire(
        request, [address = request.claimant.address, answer](const ClaimResult& result) {
          if (!result.denial) return answer(0);
          log::warning("the client at {} may not write: {}", address, result.denial->reason);
          answer(result.denial->kind == Denial::Kind::held_by_another ? EPERM : EIO);
        });
  });
}

void Attachment::on_flushed() {
  if (!owes_flush_ || !owes_flush_.exchange(false)) return;
  const std::lock_guard lock(mutex_);
  if (holder_) control_.post([holder = holder_] { holder->note_flush(); });
}

// Views.

void Attachment::compare_with(std::span<const std::string> baseline_names) {
  const std::lock_guard lock(mutex_);
  comparisons_.clear();
  for (const std::string& name : baseline_names) {
    const auto found = std::ranges::find(baselines_, name, &Baseline::name);
    comparisons_.push_back(found != baselines_.end() ? found->comparison : [](ByteRange within) {
      return std::vector{within};
    });
  }
}

std::shared_ptr<GatedDisk> Attachment::open(EventLoop& loop, User user) {
  const std::vector<Peer> peers = user.peers();
  std::unique_lock lock(mutex_);
  std::vector<Comparison> comparisons = comparisons_;
  lock.unlock();
  auto disk = exported_->open(loop, intent_.waits_for_room, std::move(comparisons));
  const auto view =
      std::make_shared<View>(shared_from_this(), loop, std::move(user), std::move(disk));
  const std::lock_guard locked_again(mutex_);
  if (ending_) throw Error(EAGAIN, "cannot open it", "the server has just closed it");
  if (!std::ranges::all_of(peers, admission_))
    throw Error(ENOENT, "cannot open it", "the client has lost its access");
  views_.push_back(view.get());
  was_opened_ = true;
  if (std::exchange(replays_for_free_, false)) view->disk->exempt_replay_from_limit();
  if (holder_ && (intent_.late_writer_name || tenure_))
    view->disk->require_permit([this, &own = *view] { ask_for_permit(own); });
  return {view, view->disk.get()};
}

void Attachment::post_to_views(const std::function<void(View&)>& work,
                               const std::function<void()>& done) {
  Join all(done ? done : [] {});
  for (View* view : views_) {
    view->loop.post([guarded = view->lifeline.guard(work), view, finish = all.add_part()] {
      guarded(*view);
      finish();
    });
  }
}

void Attachment::tell(News news) {
  const std::lock_guard lock(mutex_);
  post_to_views([this, news](View& view) { hear(view, news); });
}

void Attachment::hear(View& view, News news) {
  view.user.hear(news, *view.disk);
  if (news == News::evicted)
    view.disk->refuse_writes(EPERM, [this, &view] { on_view_quiet(view); });
}

// Access and size.

bool Attachment::admits(const Peer& peer) const {
  const std::lock_guard lock(mutex_);
  return admission_ && admission_(peer);
}

// Its paths may have changed, and only each view's own loop knows them.
void Attachment::review(Admission admission, const std::function<void()>& done) {
  std::unique_lock lock(mutex_);
  admission_ = std::move(admission);
  if (!admission_ && !ending_) ending_ = News::withdrawn;
  settle();
  post_to_views(
      [this](View& view) {
        // A later review may have given the access back, but an ending stands.
        if (ending() != News::withdrawn &&
            std::ranges::all_of(view.user.peers(), [this](auto& peer) { return admits(peer); })) {
          return;
        }
        withdraw();
        hear(view, News::withdrawn);  // Now, so that it has heard when the review is done.
      },
      done);
}

void Attachment::report_size() {
  const std::uint64_t size = exported_->volume->geometry().size;
  if (std::exchange(reported_size_, size) != size) tell(News::resized);
}

std::size_t Attachment::users() const {
  const std::lock_guard lock(mutex_);
  return std::max<std::size_t>(views_.size(), ending_ ? 0 : 1);
}

// The end.

std::optional<Attachment::News> Attachment::ending() const {
  const std::lock_guard lock(mutex_);
  return ending_;
}

void Attachment::close(bool gives_up_claim, std::function<void()> drained) {
  if (tenure_) {
    drained = [tenure = tenure_, is_leaving = std::exchange(gives_up_claim, false), drained] {
      tenure->end(is_leaving, drained ? drained : [] {});
    };
  }
  {
    const std::lock_guard lock(mutex_);
    gives_up_claim_ |= gives_up_claim;
    if (drained) awaiting_drain_.push_back(std::move(drained));
  }
  end(News::closed);
}

std::optional<Keepsake> Attachment::keep() {
  Keepsake keepsake{{.disk_id = terms_.disk_id,
                     .size = terms_.geometry.size,
                     .cache_epoch = exported_->volume->cache_epoch(),
                     .was_writable = !terms_.geometry.read_only,
                     .generation = terms_.geometry.read_only ? terms_.generation : 0}};
  std::unique_lock lock(mutex_);
  if (ending_) return std::nullopt;
  const auto holder = holder_;
  lock.unlock();
  return !holder || holder->keep(keepsake) ? std::optional(keepsake) : std::nullopt;
}

// The first reason stands. But a user who reads on after an eviction must hear of a later one too.
void Attachment::end(News why) {
  const std::lock_guard lock(mutex_);
  if (!ending_ || (ending_ == News::evicted && why != News::evicted))
    post_to_views([this, why](View& view) { hear(view, why); });
  if (!ending_) ending_ = why;
  settle();
}

void Attachment::on_view_quiet(View& view) {
  const std::lock_guard lock(mutex_);
  view.may_write = false;
  settle();
}

void Attachment::on_view_dropped(View& view) {
  const std::lock_guard lock(mutex_);
  views_.remove(&view);
  settle();
}

void Attachment::settle() {
  if (!ending_ || std::ranges::any_of(views_, &View::may_write)) return;
  // A client that has never learnt of its claim will not come back for it. Linux's client does not
  // say whether it has had the disk before, so it may have.
  const bool may_come_back = was_opened_ || intent_.resumes || intent_.claimant.kernel_mapping != 0;
  const bool gives_up = gives_up_claim_ || intent_.late_writer_name || !may_come_back;
  if (holder_) {
    control_.post([holder = std::move(holder_), member = member_, gives_up] {
      holder->leave(member, gives_up);
    });
  }
  if (!views_.empty()) return;
  for (auto& drained : std::exchange(awaiting_drain_, {})) control_.post(std::move(drained));
}

}  // namespace farblk
