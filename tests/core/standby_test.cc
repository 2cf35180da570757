// A loop goes on while its thread is stuck in a call to a disk.
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <deque>
#include <future>
#include <random>

#include "core/loop/worker.h"

namespace farblk {
namespace {

// Makes its call in place if the loop lets it, and reports what came of that.
struct Caller final : DiskCaller {
  enum class Outcome : std::uint8_t { refused, kept_the_loop, lost_the_loop };

  Caller(Worker& worker, std::function<void()> what)
      : DiskCaller(this), loop(SystemLoop::of(worker.loop())), work(std::move(what)) {
    loop.post([this] { loop.schedule(*this); });
  }

  bool call() override {
    Standby* const standby = loop.standby();
    const Outcome result = standby == nullptr ? Outcome::refused
                           : standby->cover(std::chrono::steady_clock::now(), work)
                               ? Outcome::kept_the_loop
                               : Outcome::lost_the_loop;
    std::promise<Outcome>(std::move(report)).set_value(result);
    return result != Outcome::lost_the_loop;
  }

  SystemLoop& loop;
  std::function<void()> work;
  std::promise<Outcome> report;
  std::future<Outcome> outcome = report.get_future();
};

class StandingBy : public testing::Test {
 protected:
  // Returns once the call has begun.
  Caller& get_stuck() {
    std::promise<void> has_begun;
    const std::future<void> begun = has_begun.get_future();
    Caller& caller = callers_.emplace_back(worker_, [this, &has_begun] {
      std::promise<void>(std::move(has_begun)).set_value();
      hang_.wait();
    });
    begun.wait();
    return caller;
  }

  std::promise<void> let_go_;
  std::shared_future<void> hang_ = let_go_.get_future();
  std::deque<Caller> callers_;
  Worker worker_{"stuck"};
};

TEST_F(StandingBy, WhatWasArmedBeforeTheCallStillFires) {
  const Fd bell(eventfd(0, 0));
  std::promise<void> rung;
  std::optional<FdWatcher> watcher;
  run_on(worker_.loop(), [&] {
    watcher.emplace(SystemLoop::of(worker_.loop()), [&](int) { rung.set_value(); });
    watcher->watch(bell.get(), POLLIN);
  });
  Caller& caller = get_stuck();
  eventfd_write(bell.get(), 1);
  rung.get_future().wait();
  run_on(worker_.loop(), [&] {
    EXPECT_TRUE(worker_.loop().is_this_thread());
    watcher.reset();
  });
  let_go_.set_value();
  EXPECT_EQ(caller.outcome.get(), Caller::Outcome::lost_the_loop);
}

TEST_F(StandingBy, TheLoopStopsWithoutTheThreadsThatItLeftBehind) {
  Caller& first = get_stuck();
  Caller& second = get_stuck();
  worker_.stop();
  let_go_.set_value();
  EXPECT_EQ(first.outcome.get(), Caller::Outcome::lost_the_loop);
  EXPECT_EQ(second.outcome.get(), Caller::Outcome::lost_the_loop);
}

// The calls end just as the standby wakes.
TEST_F(StandingBy, OnlyOneThreadEverHasTheLoop) {
  constexpr unsigned kTimingSeed = 20261231;
  SCOPED_TRACE("seed " + std::to_string(kTimingSeed));
  std::mt19937 random(kTimingSeed);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::atomic<int> inside = 0;
  for (int round = 0; round < 100; ++round) {
    const auto time = Standby::kPatience + std::chrono::microseconds(random() % 300) -
                      std::chrono::microseconds(200);
    callers_.emplace_back(worker_, [time] { std::this_thread::sleep_for(time); }).outcome.wait();
    // Two threads on one loop would soon meet in here, or on its lists.
    for (int post = 0; post < 20; ++post) {
      worker_.loop().post([&] {
        EXPECT_EQ(++inside, 1);
        std::this_thread::yield();
        --inside;
      });
      std::this_thread::yield();
    }
  }
  worker_.stop();
}

TEST(Poller, SeveralWatchOneDescriptor) {
  SystemLoop loop;
  const Fd bell(eventfd(0, 0));
  std::string fired;
  FdWatcher reader(loop, [&](int) { fired += 'r'; });
  FdWatcher writer(loop, [&](int) { fired += 'w'; });
  FdWatcher cancelled(loop, [&](int) { fired += 'x'; });
  reader.watch(bell.get(), POLLIN);
  writer.watch(bell.get(), POLLOUT);
  cancelled.watch(bell.get(), POLLIN);
  ASSERT_TRUE(loop.run_until([&] { return !fired.empty(); }, std::chrono::seconds(60)));
  cancelled.cancel();
  eventfd_write(bell.get(), 1);
  ASSERT_TRUE(loop.run_until([&] { return fired.size() > 1; }, std::chrono::seconds(60)));
  EXPECT_EQ(fired, "wr");
}

}  // namespace
}  // namespace farblk
