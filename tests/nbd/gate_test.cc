// The gate, with views on two threads.
#include "block/gate.h"

#include <gtest/gtest.h>

#include "core/loop/system_loop.h"
#include "core/loop/worker.h"
#include "tests/support/memory_disk.h"

namespace farblk {
namespace {

class Gating : public testing::Test {
 protected:
  struct Request : Io {
    explicit Request(IoKind wanted) {
      kind = wanted;
      length = 1;
      done = [](Io& io) { static_cast<Request&>(io).has_ended = true; };
    }
    std::atomic<bool> has_ended = false;
  };

  ~Gating() override { worker_.stop(); }
  void on_worker(const std::function<void()>& work) { run_on(worker_.loop(), work); }
  void run_until(const std::function<bool()>& condition) {
    ASSERT_TRUE(loop_.run_until(condition, std::chrono::seconds(60)));
  }
  // Long enough for a message to the worker and its answer.
  void let_messages_pass() {
    bool is_back = false;
    on_worker([&] { loop_.post([&] { is_back = true; }); });
    run_until([&] { return is_back; });
  }

  Gate gate_;
  SystemLoop loop_;
  Worker worker_{"other"};
  Region contents_{kPageSize};
  std::shared_ptr<test::MemoryDisk> near_disk_ =
      std::make_shared<test::MemoryDisk>(loop_, contents_.bytes());
  std::shared_ptr<test::MemoryDisk> far_disk_ =
      std::make_shared<test::MemoryDisk>(worker_.loop(), contents_.bytes());
  Request old_write_{IoKind::zero}, new_write_{IoKind::zero}, flush_{IoKind::flush};
  GatedDisk near_{loop_, near_disk_, gate_}, far_{worker_.loop(), far_disk_, gate_};
};

TEST_F(Gating, QuiescingWaitsForStartedWritesAndHoldsNewOnesUntilItLetsGo) {
  on_worker([&] {
    far_disk_->hold = true;
    far_.submit(old_write_);
  });
  bool is_drained = false;
  Gate::Hold hold = gate_.quiesce(loop_, [&] { is_drained = true; });
  near_.submit(new_write_);
  near_.submit(flush_);
  run_until([&] { return flush_.has_ended.load(); });
  let_messages_pass();
  EXPECT_FALSE(is_drained);

  on_worker([&] { far_disk_->release(); });
  run_until([&] { return is_drained; });
  let_messages_pass();
  EXPECT_EQ(near_disk_->submitted, 1U);
  hold.reset();
  run_until([&] { return new_write_.has_ended.load(); });
  EXPECT_EQ(new_write_.error, 0);
}

TEST_F(Gating, AViewThatHoldsTheOthersMayStillWrite) {
  on_worker([&] { far_.hold_others(); });
  near_.submit(new_write_);
  on_worker([&] { far_.submit(old_write_); });
  run_until([&] { return old_write_.has_ended.load(); });
  EXPECT_EQ(near_disk_->submitted, 0U);
  on_worker([&] { far_.release_others(); });
  run_until([&] { return new_write_.has_ended.load(); });
}

TEST_F(Gating, AViewWithoutItsPermitDoesNotHoldTheRightfulWriter) {
  on_worker([&] {
    far_.require_permit([] {});
    far_.hold_others();
    far_.submit(old_write_);
  });
  near_.submit(new_write_);
  run_until([&] { return new_write_.has_ended.load(); });
  on_worker([&] { far_.deny_permit(EPERM); });
  run_until([&] { return old_write_.has_ended.load(); });
  EXPECT_EQ(old_write_.error, EPERM);
}

TEST_F(Gating, ClosingFailsHeldWritesAndWaitsForStartedOnes) {
  near_disk_->hold = true;
  near_.submit(old_write_);
  near_.set_paused(true);
  near_.submit(new_write_);
  bool is_closed = false;
  near_.close([&] { is_closed = true; });
  run_until([&] { return new_write_.has_ended.load(); });
  let_messages_pass();
  EXPECT_EQ(new_write_.error, ECANCELED);
  EXPECT_FALSE(is_closed);
  near_disk_->release();
  run_until([&] { return is_closed; });
  EXPECT_TRUE(old_write_.has_ended);
}

}  // namespace
}  // namespace farblk
