// One client's hold on an export. Every protocol gets it from Attachments::attach().
#pragma once

#include <list>
#include <mutex>

#include "daemon/exports/access.h"
#include "daemon/exports/claim_holder.h"
#include "daemon/exports/host_tenure.h"
#include "daemon/exports/intent.h"

namespace farblk {

// Any thread, unless it says otherwise. Its views keep it alive. Its claim, if it has one, passes
// on only when it has ended and no view has a write left.
class Attachment : public std::enable_shared_from_this<Attachment> {
 public:
  enum class News : std::uint8_t {
    // With these three it has ended. The user must drop each view as soon as that is idle.
    closed,
    withdrawn,  // The client may attach anew: its export or its right has changed or gone.
    evicted,    // Its claim has gone to another. Its writes fail, but the user may go on reading.

    resized,
    throttled,     // Each second in which the export's limit has made a request wait.
    out_of_reach,  // The client is better off with another server.
  };
  // Both are called on the view's loop, while the view exists.
  struct User {
    std::function<std::vector<Peer>()> peers;  // As they are now.
    std::function<void(News, GatedDisk& view)> hear;
  };

  // A snapshot of the same export as the attached one, which the client may read as well.
  struct Baseline {
    std::string name, disk_id;  // The name is what follows the '@'.
    Comparison comparison;
  };

  Attachment(EventLoop& control, std::shared_ptr<const Export> exported, Intent intent, Terms terms,
             Admission admission, std::vector<Baseline> baselines = {});
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment();

  const Export& exported() const { return *exported_; }
  const Terms& terms() const { return terms_; }
  std::optional<News> ending() const;  // Why it has ended, if it has.
  bool admits(const Peer& peer) const;
  const HostTenure& tenure() const { return *tenure_; }  // Only of a host.
  const std::vector<Baseline>& baselines() const { return baselines_; }
  // For the views that are opened from now on. See Extent::unchanged. All differs from a baseline
  // that there is not.
  void compare_with(std::span<const std::string> baseline_names);

  // A view for one queue or connection, on that one's loop, where it must also be dropped. Throws
  // if the attachment has ended, or does not admit the user.
  std::shared_ptr<GatedDisk> open(EventLoop& loop, User user);
  void on_flushed();  // To be called after each flush that has succeeded. It is cheap.

  // `drained` runs on the control loop once all views have been dropped. A claim that is not given
  // up is held for the grace period. A host's attachment is closed once, on the control thread, and
  // its writes are flushed first.
  void close(bool gives_up_claim, std::function<void()> drained = {});
  // For a late writer or a reader, whose connection goes on in the next process. Nothing if it has
  // ended. Control thread only.
  std::optional<Keepsake> keep();
  void withdraw() { end(News::withdrawn); }

 private:
  friend class Attachments;
  struct View;

  // These are for the control thread.
  void join(std::shared_ptr<ClaimHolder> holder, ClaimRequest request);
  void claim(const std::function<void(const std::optional<Denial>&)>& done);
  void begin_tenure(Standstills& standstills, const Done& stored);
  void revoke_idle_permits(const std::function<void(bool)>& answer);
  void review(Admission admission, const std::function<void()>& done);
  void report_size();
  std::size_t users() const;

  void ask_for_permit(View& view);
  void end(News why);
  void tell(News news);
  void hear(View& view, News news);
  void on_view_quiet(View& view);
  void on_view_dropped(View& view);
  // These two need the mutex.
  void post_to_views(const std::function<void(View&)>& work,
                     const std::function<void()>& done = {});
  void settle();

  EventLoop& control_;
  std::shared_ptr<const Export> exported_;
  const Intent intent_;
  Terms terms_;
  const std::vector<Baseline> baselines_;
  std::uint64_t reported_size_;
  ClaimRequest claim_request_;
  std::uint64_t member_ = 0;
  std::shared_ptr<HostTenure> tenure_;
  std::atomic<bool> owes_flush_ = false;  // See Claims::note_flush().

  mutable std::mutex mutex_;
  Admission admission_;
  std::vector<Comparison> comparisons_;
  std::shared_ptr<ClaimHolder> holder_;  // Null for a reader, and once it has left.
  std::list<View*> views_;
  std::optional<News> ending_;
  bool was_opened_ = false, gives_up_claim_ = false, replays_for_free_ = false;
  std::vector<std::function<void()>> awaiting_drain_;
};

}  // namespace farblk
