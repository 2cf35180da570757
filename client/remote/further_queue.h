// A queue of a mapping beyond the first, with a loop and a session of its own. In each round it
// joins the first queue's open of the export. Whenever it has not, its requests take a detour
// through the first queue, which alone knows whether they may go on, must wait or have to fail.
#pragma once

#include "client/remote/detour.h"

namespace farblk {

// Make and destroy it while the first queue's thread stands still. `client` must outlive it.
class FurtherQueue final : public Disk, private BlockClient::Member {
 public:
  FurtherQueue(BlockClient& client, FirstQueue& first, std::size_t index);

  // These two are for any thread.
  bool is_joined() const { return is_joined_; }
  std::uint64_t requests() const { return requests_.total(); }

  Geometry geometry() const override;
  void submit(Io& io) override;
  Arena* arena() override { return &client_.arena(); }
  std::string_view holdup(TimePoint since) const override { return io_.holdup(since); }

 private:
  void on_round(FirstQueue::Round round, const Geometry& geometry);
  void ask_to_join();
  void on_join_answer(const OpenAnswer& answer);
  void leave();
  void report_trouble();

  void on_connected() override { ask_to_join(); }
  void on_session_lost() override { report_trouble(); }
  void on_slot_available() override { io_.pump(); }
  void on_requests_stranded() override { io_.fail_overdue_in_line(); }
  void on_news() override;

  BlockClient& client_;
  FirstQueue& first_;
  Lifeline lifeline_;
  RequestCount requests_;
  Geometry geometry_;
  FirstQueue::Round round_;
  std::atomic<bool> is_joined_ = false;
  bool is_asking_ = false;
  Detour detour_;
  RemoteIo io_;
  Timer ask_again_;
};

}  // namespace farblk
