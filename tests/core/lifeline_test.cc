// A late callback must not reach an object that has gone, nor a job end before its last part.
#include "core/loop/lifeline.h"

#include <gtest/gtest.h>

#include "core/loop/join.h"
#include "core/loop/system_loop.h"

namespace farblk {
namespace {

TEST(Lifeline, GuardedWorkEndsWithACutOrTheOwner) {
  int sum = 0;
  const auto add = [&](int number) { sum += number; };
  std::optional<Lifeline> lifeline(std::in_place);
  const auto before_cut = lifeline->guard(add);
  before_cut(1);
  lifeline->cut();
  const auto after_cut = lifeline->guard(add);
  before_cut(10);
  after_cut(100);
  lifeline.reset();
  after_cut(1000);
  EXPECT_EQ(sum, 101);
}

TEST(Lifeline, WorkThatIsOnItsWayIsDroppedToo) {
  SystemLoop loop;
  std::vector<int> arrived;
  const auto note = [&](int number) { arrived.push_back(number); };
  const Lifeline staying;
  Lifeline().guard_on(loop, note)(1);
  staying.guard_on(loop, note)(2);
  ASSERT_TRUE(loop.run_until([&] { return !arrived.empty(); }, std::chrono::seconds(10)));
  EXPECT_EQ(arrived, std::vector{2});
}

TEST(Join, WaitsForItsScopeAndEveryPart) {
  int calls = 0;
  std::function<void()> late_part;
  {
    Join all([&] { ++calls; });
    all.add_part()();
    EXPECT_EQ(calls, 0);
    late_part = all.add_part();
  }
  EXPECT_EQ(calls, 0);
  late_part();
  EXPECT_EQ(calls, 1);
}

}  // namespace
}  // namespace farblk
