// The arena and the stream, against simple models.
#include <gtest/gtest.h>
#include <algorithm>

#include <random>

#include "core/net/stream.h"

namespace farblk {
namespace {

constexpr unsigned kSeed = 20261225;

TEST(Arena, AlwaysLendsTheLowestFreeRun) {
  SCOPED_TRACE("seed " + std::to_string(kSeed));
  std::mt19937 random(kSeed);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  constexpr std::size_t kPages = 300;
  const Region region(kPages * kPageSize);
  Arena arena(region.bytes());
  std::string model(kPages, '.');
  std::vector<Bytes> lent;
  const auto page_of = [&](Bytes bytes) {
    return (bytes.data() - region.bytes().data()) / kPageSize;
  };
  for (int step = 0; step < 5000; ++step) {
    if (!lent.empty() && random() % 2 == 0) {
      std::swap(lent[random() % lent.size()], lent.back());
      const std::size_t pages = lent.back().size() / kPageSize;
      model.replace(page_of(lent.back()), pages, pages, '.');
      arena.release(lent.back());
      lent.pop_back();
      continue;
    }
    const std::size_t pages = 1 + random() % (random() % 4 == 0 ? 150 : 3);
    const Bytes bytes = arena.allocate(pages * kPageSize);
    const std::size_t expected = model.find(std::string(pages, '.'));
    ASSERT_EQ(bytes.empty() ? std::string::npos : page_of(bytes), expected);
    if (bytes.empty()) continue;
    model.replace(expected, pages, pages, 'x');
    lent.push_back(bytes);
  }
}

TEST(Arena, SmallRequestsWaitBehindALargeOne) {
  struct Counter final : Arena::Waiter {
    void on_memory_available() override { ++wakes; }
    int wakes = 0;
  } large, small;
  const Region region(4 * kPageSize);
  Arena arena(region.bytes());
  const Bytes first = arena.allocate(1);
  EXPECT_TRUE(arena.allocate(4 * kPageSize, large).empty());
  EXPECT_TRUE(arena.allocate(1, small).empty());
  arena.release(first);
  EXPECT_EQ(std::pair(large.wakes, small.wakes), std::pair(1, 0));
  arena.release(arena.allocate(4 * kPageSize, large));
  EXPECT_GT(small.wakes, 0);
  EXPECT_FALSE(arena.allocate(1, small).empty());
}

// Takes its input in random amounts, now from the buffer and now directly.
struct Reader final : Stream::Handler {
  Reader(SystemLoop& loop, int socket, std::size_t total)
      : received(total), stream(loop, {.socket = Fd(socket)}, *this) {}

  void on_input() override {
    while (!stream.is_receiving() && taken < received.size()) {
      const std::size_t count = std::min<std::size_t>(
          1 + random() % (random() % 8 == 0 ? 300'000 : 100), received.size() - taken);
      stream.receive(std::span(received).subspan(taken, count));
      taken += count;
    }
  }
  void on_closed(int error) override { closed_with = error; }

  std::mt19937 random{kSeed};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::vector<std::byte> received;
  std::size_t taken = 0;
  int closed_with = -1;
  Stream stream;
};

TEST(Stream, CarriesEveryByteInOrder) {
  SCOPED_TRACE("seed " + std::to_string(kSeed));
  SystemLoop loop;
  std::array<int, 2> sockets{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()), 0);
  std::vector<std::byte> sent(4 << 20);
  Reader writer(loop, sockets[0], 0);
  Reader reader(loop, sockets[1], sent.size());
  for (std::byte& byte : sent) byte = static_cast<std::byte>(writer.random());
  for (ConstBytes rest = sent; !rest.empty();) {
    const ConstBytes part =
        rest.first(std::min<std::size_t>(1 + writer.random() % 2000, rest.size()));
    if (writer.random() % 2 == 0) {
      writer.stream.write(part);
    } else {
      writer.stream.write_borrowed(part);
    }
    rest = rest.subspan(part.size());
  }
  ASSERT_TRUE(
      loop.run_until([&] { return writer.stream.unsent_bytes() == 0; }, std::chrono::seconds(60)));
  writer.stream.close();
  ASSERT_TRUE(loop.run_until([&] { return reader.closed_with == 0; }, std::chrono::seconds(60)));
  EXPECT_TRUE(reader.received == sent);
}

TEST(Loop, ATaskThatYieldsRunsAfterTheNextTurnsOtherWork) {
  SystemLoop loop;
  std::string order;
  Task other(loop, [&] { order += 'o'; });
  Timer next_turn(loop, [&] { other.schedule(); });
  Task yielding(loop, [&] { order += 'y'; });
  Task first(loop, [&] {
    yielding.schedule_next_turn();
    next_turn.start({});
  });
  first.schedule();
  ASSERT_TRUE(loop.run_until([&] { return order.size() == 2; }, std::chrono::seconds(60)));
  EXPECT_EQ(order, "oy");
}

TEST(PollingPolicy, PollsOnlyWhileWaitsAreShortAndTheCpuIsSpare) {
  using namespace std::chrono_literals;
  const TimePoint now = TimePoint() + 1h;
  PollingPolicy policy;
  policy.on_waited(1us);
  EXPECT_EQ(policy.poll_until(now), now) << "it is off by default";
  policy.set_limit(100us);
  for (int wait = 0; wait < PollingPolicy::kShortWaitsNeeded; ++wait) {
    EXPECT_EQ(policy.poll_until(now), now) << "a few events may come close together by chance";
    policy.on_waited(150us);
  }
  EXPECT_EQ(policy.poll_until(now), now + 100us);
  policy.on_yielded(now - 20us, now);
  EXPECT_EQ(policy.poll_until(now), now + 100us);
  policy.on_polled_in_vain(now);
  EXPECT_EQ(policy.poll_until(now + 1ms), now + 1ms);
  EXPECT_EQ(policy.poll_until(now + 3ms), now + 3ms + 100us);
  policy.on_yielded(now - 3ms, now);
  EXPECT_EQ(policy.poll_until(now + 3ms), now + 3ms);
  EXPECT_EQ(policy.poll_until(now + 1s), now + 1s + 100us);
  policy.on_waited(1ms);
  policy.on_waited(1us);
  EXPECT_EQ(policy.poll_until(now + 1s), now + 1s);
}

TEST(Loop, WorkRunsOnceAndCancelledWorkNever) {
  SystemLoop loop;
  std::string order;
  Timer late(loop, [&] { order += 'c'; });
  Timer cancelled(loop, [&] { order += 'x'; });
  Task task(loop, [&] { order += 'a'; });
  late.start(std::chrono::milliseconds(2));
  cancelled.start({});
  cancelled.cancel();
  task.schedule();
  task.schedule();
  ASSERT_TRUE(loop.run_until([&] { return order.size() == 2; }, std::chrono::seconds(60)));
  std::ranges::sort(order);
  EXPECT_EQ(order, "ac");
}

}  // namespace
}  // namespace farblk
