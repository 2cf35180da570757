// The first queue of a RemoteVolume, and the only one that decides anything: see FurtherQueue. It
// reopens the export whenever the server has forgotten or withdrawn it, and resumes only if the
// evidence says that this is safe.
#pragma once

#include <functional>
#include <memory>

#include "client/remote/background_flush.h"
#include "client/remote/block_client.h"
#include "client/remote/remote_io.h"
#include "client/remote/remote_options.h"
#include "client/remote/remote_state.h"
#include "client/remote/replay.h"
#include "core/loop/lifeline.h"
#include "core/loop/offload.h"

namespace farblk {

// The BlockClient must outlive it. If it is not idle, destroy the two together.
class FirstQueue final : public Disk, private BlockClient::Member {
 public:
  FirstQueue(BlockClient& client, const RemoteOptions& options, std::function<void()> changed);

  RemoteState state() const { return state_; }
  bool is_waiting() const { return state_ < RemoteState::open; }
  bool is_blocked() const {
    return state_ >= RemoteState::blocked && state_ < RemoteState::rejected;
  }
  bool is_past_outage_limit() const { return io_.is_past_outage_limit(); }
  // Why it is rejected or blocked, or why the server keeps it waiting.
  const std::optional<Error>& problem() const { return problem_; }
  const Evidence& evidence() const { return evidence_.current(); }
  EvidenceKeeper& evidence_keeper() { return evidence_; }
  // Whether geometry() is known: once it was open, or from the evidence of an earlier run.
  bool has_geometry() const { return evidence().opened; }
  bool is_throttled() const { return loop().now() < throttled_until_; }
  bool has_baseline() const { return granted_.has_baseline; }  // The one that the options name.
  bool has_unflushed_writes() const { return account_.ledger().has_unflushed_writes(); }
  std::uint64_t unflushed_bytes() const { return account_.ledger().unflushed_bytes(); }
  ReplayLog& replay_log() { return account_.ledger().copies(); }
  std::string_view replay_state() const;  // "off", "ready", "exposed" or "needless".
  std::uint64_t requests() const { return requests_.total(); }
  std::uint64_t replays() const { return replays_; }
  bool replay_waits_for_room() const { return replay_.waits_for_room(); }

  // The operator's override: opens the export as it is now. After a replay that has failed, it
  // tries that again instead.
  void resume(Done done);
  // See RemoteVolume.
  void close(bool keep_claim, std::function<void(int error)> done);
  void forbid_replay() { may_replay_ = false; }  // Once its writes have been reported as lost.
  // Fails all I/O that waits, and all later I/O. What is in flight ends with the session.
  void abort() { handle(RemoteEvent::close); }

  // For further queues. A round is under way while the export is open and the server lets them
  // join.
  struct Round {
    std::uint64_t number = 0;  // 0 for none.
    Uuid group{};
  };
  const Round& round() const { return round_; }
  // `changed` is called after each change of round().
  void watch_rounds(std::function<void()> changed) { watchers_.push_back(std::move(changed)); }
  void on_trouble(std::uint64_t round);
  QueueAccount& account() { return account_; }
  // Apart from arena(), all of which may be with writes that wait at the gate for a detour to end.
  Arena& detour_arena() { return detour_arena_.get(); }
  EventLoop& loop() const { return client_.loop(); }
  void submit(Io& io, TimePoint deadline) { io_.submit(io, deadline); }

  Geometry geometry() const override { return geometry_; }
  void submit(Io& io) override {
    requests_.count();
    io_.submit(io);
  }
  Arena* arena() override {
    return own_arena_.get().capacity() == 0 ? &client_.arena() : &own_arena_.get();
  }
  std::string_view holdup(TimePoint since) const override {
    return is_throttled() ? "the export's limits on the server" : io_.holdup(since);
  }

 private:
  // Derives from Io so that the last flush can find its disk again.
  struct Closing : Io {
    FirstQueue* disk = nullptr;
    bool keep_claim = false;
    std::function<void(int)> closed;
    std::optional<int> deferred;  // The flush's result, while another request of ours is out.
  };

  // The only way in which the state changes.
  void handle(RemoteEvent event, std::optional<Error> reason = {});
  void enter_state(RemoteEvent event);
  void set_round(Round round);
  std::string action() const;
  Error danger(int code, std::string_view why) const;

  void ask_to_open();
  void on_open_answer(OpenAnswer answer);
  void on_replay_room_changed();
  void on_replayed();
  void on_replay_failed(int error);
  void record_evidence();
  void adopt(const Evidence& fresh);
  void answer_resume(const std::optional<Error>& error);
  void close_device(bool keep_claim, BlockClient::Reply done = [](int, ConstBytes) {});
  void query_size();
  void on_size(int error, ConstBytes reply);
  void resize(std::uint64_t size);
  void store_last_evidence(int flush_error);
  void on_own_request_ended();
  void finish_closing(int flush_error);

  void on_connected() override;
  void on_session_lost() override;
  void on_slot_available() override;
  void on_requests_stranded() override { io_.fail_overdue_in_line(); }
  void on_news() override;
  void on_throttled(std::uint32_t device) override {
    // The server says so once a second.
    if (device_ && device_->id == device) throttled_until_ = loop().now() + std::chrono::seconds(2);
  }
  bool is_served() const override {
    return state_ != RemoteState::waiting && state_ != RemoteState::opening &&
           state_ < RemoteState::rejected;
  }

  BlockClient& client_;
  const RemoteOptions options_;
  RemoteState state_ = RemoteState::waiting;
  // Cut at each change of state, so that an answer can tell that nobody waits for it any more.
  Lifeline stay_;
  Lifeline lifeline_;
  std::optional<Error> problem_;
  Geometry geometry_;
  std::optional<AccessMode> promised_mode_;  // What its users were told, once it has been open.
  std::optional<RemoteDevice> device_;       // While the server has it open.
  OpenReply granted_;
  std::optional<TimePoint> first_refusal_;  // Since it was last open.
  unsigned size_queries_due_ = 0;           // The first is under way.
  bool has_unseen_news_ = false;            // It came while the evidence was being stored.
  TimePoint throttled_until_;
  Done resumed_;
  Closing closing_;
  std::uint64_t rounds_asked_for_ = 0;
  Round round_;
  std::vector<std::function<void()>> watchers_;
  RequestCount requests_;
  QueueAccount account_;
  EvidenceKeeper evidence_;
  // The session's arena is for its first disk. Sharing it would let one that is slow or limited
  // take the buffers of the others.
  SessionArena own_arena_, detour_arena_;
  RemoteIo io_;
  Replay replay_;
  bool may_replay_ = replay_log().capacity() != 0;
  bool has_replay_failed_ = false;  // And that is why it is blocked.
  std::uint64_t replays_ = 0;
  BackgroundFlush background_flush_;
  Task changed_;
  Timer pause_, slow_recording_;
};

}  // namespace farblk
