// Rate limits on the simulated clock, where a rate can be checked exactly.
#include "block/filters/throttle.h"

#include <gtest/gtest.h>

#include "block/gate.h"
#include "tests/sim/world.h"

namespace farblk::sim {
namespace {

class InstantDisk final : public Disk {
 public:
  explicit InstantDisk(EventLoop& loop) : loop_(loop) {}
  Geometry geometry() const override { return {}; }
  void submit(Io& io) override {
    loop_.post([&io] { io.finish(0); });
  }

 private:
  EventLoop& loop_;
};

// Keeps `depth` writes in flight, on a thread of its own.
class Writer {
 public:
  Writer(World& world, const std::shared_ptr<Throttle>& throttle, Gate& gate, std::size_t depth,
         std::uint64_t length)
      : loop(world),
        view(loop,
             std::make_shared<ThrottledDisk>(loop, std::make_unique<InstantDisk>(loop), throttle),
             gate),
        writes_(depth) {
    for (Write& write : writes_) {
      write.writer = this;
      write.kind = IoKind::write;
      write.length = length;
      write.done = [](Io& io) {
        Writer& self = *static_cast<Write&>(io).writer;
        ++(io.error == 0 ? self.succeeded : self.failed);
        if (io.error == 0) self.view.submit(io);
      };
      loop.post([this, &write] { view.submit(write); });
    }
  }

  SimLoop loop;
  GatedDisk view;
  double succeeded = 0, failed = 0;

 private:
  struct Write : Io {
    Writer* writer = nullptr;
  };
  std::deque<Write> writes_;
};

class Limits : public testing::Test {
 protected:
  Writer& add_writer(std::size_t depth, std::uint64_t length = 4096) {
    return writers_.emplace_back(world_, throttle_, gate_, depth, length);
  }
  double requests_in(Duration time) {
    for (Writer& writer : writers_) writer.succeeded = 0;
    world_.run_until([] { return false; }, time);
    double sum = 0;
    for (const Writer& writer : writers_) sum += writer.succeeded;
    return sum;
  }

  World world_{1};
  Gate gate_;
  std::shared_ptr<Throttle> throttle_ = std::make_shared<Throttle>();
  std::deque<Writer> writers_;
};

TEST_F(Limits, AllViewsShareOneRateAndTakeTurns) {
  throttle_->set({.requests_per_second = 200});
  const Writer& deep = add_writer(64);
  const Writer& shallow = add_writer(2);
  EXPECT_NEAR(requests_in(10s), 2000, 10);
  EXPECT_NEAR(deep.succeeded, shallow.succeeded, 20);
  EXPECT_NEAR(std::chrono::duration<double>(throttle_->total_delay()).count(), 66 * 10, 30);
}

TEST_F(Limits, TheTighterOfTwoLimitsDecides) {
  throttle_->set({.requests_per_second = 200, .bytes_per_second = 50 << 20});
  add_writer(8, 1 << 20);
  EXPECT_NEAR(requests_in(10s), 500, 5);
  throttle_->set({.requests_per_second = 20, .bytes_per_second = 50 << 20});
  EXPECT_NEAR(requests_in(10s), 200, 5);
}

TEST_F(Limits, UnusedTimeIsSavedUpToTheBurst) {
  throttle_->set({.requests_per_second = 100, .burst = 3s});
  requests_in(60s);
  add_writer(64);
  EXPECT_NEAR(requests_in(1s), 400, 5);
  EXPECT_NEAR(requests_in(1s), 100, 5);
}

TEST_F(Limits, ANewLimitAppliesToRequestsThatAlreadyWait) {
  throttle_->set({.bytes_per_second = 1});
  add_writer(4);
  EXPECT_EQ(requests_in(10s), 1);
  throttle_->set({.requests_per_second = 100});
  EXPECT_NEAR(requests_in(2s), 200, 15);
}

TEST_F(Limits, QuiescingDoesNotWaitForTheLimitButIsPaidForLater) {
  throttle_->set({.requests_per_second = 10});
  Writer& writer = add_writer(50);
  requests_in(1s);
  bool is_drained = false;
  Gate::Hold hold = gate_.quiesce(writer.loop, [&] { is_drained = true; });
  EXPECT_EQ(requests_in(1s), 50);
  EXPECT_TRUE(is_drained);
  hold.reset();
  EXPECT_NEAR(requests_in(9s), 50, 2);
}

TEST_F(Limits, ARequestThatIsDroppedCostsNothing) {
  throttle_->set({.requests_per_second = 1});
  for (int round = 0; round < 10; ++round) {
    Writer& writer = add_writer(1);
    requests_in(10ms);
    writer.loop.post([&] { writer.view.close([] {}); });
    requests_in(10ms);
  }
  add_writer(1);
  EXPECT_NEAR(requests_in(10s), 10, 1);
}

TEST_F(Limits, ClosingDropsWhatIsDelayed) {
  throttle_->set({.bytes_per_second = 1});
  Writer& writer = add_writer(8);
  requests_in(1s);
  bool is_closed = false;
  writer.loop.post([&] { writer.view.close([&] { is_closed = true; }); });
  EXPECT_EQ(requests_in(1s), 0);
  EXPECT_TRUE(is_closed);
  EXPECT_EQ(writer.failed, 8);
}

}  // namespace
}  // namespace farblk::sim
