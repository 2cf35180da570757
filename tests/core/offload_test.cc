// Work that waits must hold up neither the loop nor the work of others.
#include "core/loop/offload.h"

#include <gtest/gtest.h>

#include <deque>
#include <future>
#include <set>

#include "core/log.h"
#include "core/loop/system_loop.h"
#include "core/outlet.h"
#include "core/process/record_writer.h"

namespace farblk {
namespace {

class Offloading : public testing::Test {
 protected:
  void run_until(const std::function<bool()>& condition) {
    ASSERT_TRUE(loop_.run_until(condition, std::chrono::seconds(60)));
  }

  SystemLoop loop_;
  std::promise<void> let_go_;
  std::shared_future<void> hang_ = let_go_.get_future();
};

TEST_F(Offloading, BringsBackResultsAndFailures) {
  Offloader offloader(loop_, 1);
  std::vector<int> seen;
  const auto note = [&](int result, const Error* error) {
    seen.push_back(error != nullptr ? -error->code() : result);
  };
  offloader.fetch([] { return 7; }, note);
  offloader.fetch([]() -> int { throw Error(ENOSPC, "on purpose"); }, note);
  offloader.fetch([]() -> int { throw std::bad_alloc(); }, note);
  run_until([&] { return offloader.is_idle(); });
  EXPECT_EQ(seen, (std::vector{7, -ENOSPC, -EIO}));
}

TEST_F(Offloading, AShareThatHangsUsesUpOnlyItself) {
  Offloader stuck(loop_, 2), healthy(loop_, 1);
  int finished = 0;
  for (int i = 0; i < 50; ++i)
    stuck.offload([hang = hang_] { hang.wait(); }, [&](const Error*) { ++finished; });
  healthy.offload([] {}, [](const Error*) {});
  run_until([&] { return healthy.is_idle(); });
  EXPECT_EQ(finished, 0);
  let_go_.set_value();
  run_until([&] { return finished == 50; });
}

TEST_F(Offloading, SharesThatTakeTurnsUseTheSameThreads) {
  constexpr std::size_t kShares = 200;
  std::deque<Offloader> shares;
  std::set<pid_t> threads;
  while (shares.size() < kShares) {
    shares.emplace_back(loop_, 1).fetch(gettid,
                                        [&](pid_t id, const Error*) { threads.insert(id); });
    run_until([&] { return shares.back().is_idle(); });
  }
  EXPECT_LT(threads.size(), kShares / 2);
}

TEST_F(Offloading, CancellingWaitsForNothingAndStartsNothing) {
  const auto helpers = std::make_shared<Helpers>(1);
  const auto started = std::make_shared<std::atomic<int>>();
  {
    Offloader offloader(loop_, helpers);
    for (int i = 0; i < 2; ++i) {
      offloader.offload(
          [started, hang = hang_] {
            ++*started;
            hang.wait();
          },
          [](const Error*) { ADD_FAILURE(); });
    }
    run_until([&] { return *started == 1; });
  }
  let_go_.set_value();
  Offloader later(loop_, helpers);
  later.offload([] {}, [](const Error*) {});
  run_until([&] { return later.is_idle(); });
  EXPECT_EQ(*started, 1);
}

TEST_F(Offloading, ARecordThatChangesWhileItIsWrittenEndsUpAsTheNewest) {
  struct SlowStore final : StateFiles {
    std::optional<StateRecord> load(const std::string& /*name*/) override { return {}; }
    void save(const std::string& /*name*/, const StateRecord& record) override {
      hang.wait();
      saved.push_back(record.number("n"));
    }
    void remove(const std::string& /*name*/) override {}
    std::shared_future<void> hang;
    std::vector<std::uint64_t> saved;
  };
  const auto store = std::make_shared<SlowStore>();
  store->hang = hang_;
  RecordWriter writer(loop_, store, "record");
  StateRecord record;
  int answers = 0;
  for (std::uint64_t n = 1; n <= 3; ++n) {
    record.set("n", n);
    writer.save(record, [&](const Error*) { ++answers; });
  }
  EXPECT_FALSE(writer.holds(record));
  let_go_.set_value();
  run_until([&] { return answers == 3; });
  EXPECT_EQ(store->saved, (std::vector<std::uint64_t>{1, 3}));
  EXPECT_TRUE(writer.holds(record));
}

TEST_F(Offloading, AnOutletWhoseReaderHangsDropsTextInsteadOfWaiting) {
  const auto delivered = std::make_shared<std::atomic<int>>();
  Outlet outlet([hang = hang_, delivered](const std::string&) {
    hang.wait();
    ++*delivered;
  });
  int taken = 0;
  while (outlet.write("line")) ++taken;
  let_go_.set_value();
  run_until([&] { return *delivered == taken; });
  EXPECT_GT(taken, 1000);
}

TEST_F(Offloading, ATurnThatBlocksIsReportedWhenDebugging) {
  std::string lines;
  set_log_handler([&](LogLevel, std::string_view line) { lines += line; });
  set_log_level(LogLevel::debug);
  bool has_run = false;
  loop_.post([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(150));
    has_run = true;
  });
  run_until([&] { return has_run; });
  set_log_level(LogLevel::info);
  set_log_handler(nullptr);
  EXPECT_NE(lines.find("a turn of the loop"), std::string::npos);
}

}  // namespace
}  // namespace farblk
