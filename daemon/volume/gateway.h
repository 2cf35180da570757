// This daemon's part in a disk that several daemons offer. It stands by until a writer turns to it,
// and then takes over: it judges the writer by the shared claims, takes the record, fences the
// former gateway, and only then grants the claim. Judging comes first, or any stranger could knock
// out the rightful writer.
#pragma once

#include "daemon/volume/claims.h"
#include "storage/arbiter.h"

namespace farblk {

// The shared record, in the place of state files. Its one thread makes all calls to the arbiter.
class SharedRecord final : public StateFiles {
 public:
  explicit SharedRecord(std::shared_ptr<Arbiter> shared) : arbiter(std::move(shared)) {}

  std::optional<StateRecord> load(const std::string& name) override;
  void save(const std::string& name, const StateRecord& record) override;
  void remove(const std::string& name) override;

  const std::shared_ptr<Arbiter> arbiter;
};

// All calls belong on the claims' loop.
class Gateway {
 public:
  // `claims` must have `record` as their files. The gateway sets `is_cut_off` while it cannot reach
  // the disk, so that clients should go elsewhere, and calls `on_cut_off` when that begins.
  struct Setup {
    std::string disk_id, storage_id;
    std::atomic<bool>& is_cut_off;
    std::function<void()> on_cut_off;
    bool has_term = false;  // A move has begun one, and has stored the claims in it.
  };
  Gateway(Claims& claims, const SharedRecord& record, Setup setup);

  void acquire(ClaimRequest request, Claims::Answer answer);  // In place of that of the claims.
  // Takes over without a claim, and stays for as long as the result exists, unless it is deposed.
  std::shared_ptr<void> hold_term(Claims::Answer answer);
  void refuse_waiters(const Denial& denial);
  void drop_waiters() { waiters_.clear(); }

  bool is_serving() const { return role_ == Role::serving; }
  bool sees_writer_elsewhere() const { return sees_writer_elsewhere_ && !is_serving(); }
  std::uint64_t term() const { return is_serving() ? terms_ : 0; }  // It differs for each.
  const std::string& latest_host() const { return latest_host_; }   // Whose term was the last.
  const std::string& problem() const { return problem_; }
  // For a client that knows the disk with a larger size than we do: whether we have looked at the
  // disk since the first such call.
  bool has_rechecked_size(std::uint64_t size);

 private:
  enum class Role : std::uint8_t { standby, taking_over, serving, stepping_down };
  struct Waiter {
    ClaimRequest request;
    Claims::Answer answer;
    bool wants_only_term = false;
    bool is_due = false;  // It came before the running call began.
    std::optional<std::uint64_t> changes_at_first;
  };

  template <class Call, class Receive>
  void ask(const Call& call, const Receive& receive);
  void tick();
  void go_on();
  void look();
  void on_look(const Arbiter::Standing& standing);
  void on_disk_reached();
  std::optional<Denial> judge(Waiter& waiter, const Arbiter::Standing& standing, Duration silence,
                              bool& may_take_over);
  void take_over(const Arbiter::Standing& standing, TimePoint heard_at);
  void finish_taking_over(const Arbiter::Standing& standing, TimePoint heard_at);
  void give_up_taking_over(const Error* error);
  void beat();
  void step_down();
  void set_cut_off(std::string problem);

  Claims& claims_;
  EventLoop& loop_;
  std::shared_ptr<Arbiter> arbiter_;
  std::string disk_id_, storage_id_;
  std::atomic<bool>& is_cut_off_;
  std::function<void()> on_cut_off_;
  Role role_;
  std::uint64_t terms_ = 1;
  std::shared_ptr<void> holds_ = std::make_shared<char>();
  std::list<Waiter> waiters_;

  std::pair<std::uint64_t, std::uint64_t> last_seen_;  // The version and the beats.
  std::uint64_t changes_seen_ = 0;
  std::optional<TimePoint> heard_at_;  // From the serving gateway, as far as we can tell.
  std::string latest_host_;
  bool sees_writer_elsewhere_ = true;  // Through a gateway that is alive. In doubt, it does.

  std::uint64_t doubted_size_ = 0;
  TimePoint doubted_at_, asked_at_, checked_at_;

  std::uint64_t completions_seen_ = 0;
  int silent_ticks_ = 0;
  std::string problem_;
  Timer tick_, go_on_;
  Offloader calls_;
};

}  // namespace farblk
