// Requests, buffers and messages, and what misuse of them does.
#include <sys/mman.h>

#include <thread>

#include "core/fd.h"
#include "tests/transport/fixture.h"

namespace farblk {
namespace {

TEST_F(Transport, AWriteBringsItsHeaderAndData) {
  for (const bool checksum : {false, true}) {
    TestClient& user = connect({.checksum = checksum});
    std::ranges::fill(user.buffer.bytes(), std::byte{'x'});
    const std::string header(kMaxHeaderSize, 'h');
    ASSERT_EQ(user.write(header, kLimits.max_io_size), 0);
    const Request request = next_request();
    EXPECT_EQ(text_of(request.header()), header);
    EXPECT_EQ(text_of(request.data()), std::string(kLimits.max_io_size, 'x'));
    EXPECT_EQ(resp_rdma(request, 0), 0);
    EXPECT_EQ(next_status(user), 0);
  }
}

TEST_F(Transport, AReadLandsInTheBufferThatItNamed) {
  TestClient& user = connect();
  const Bytes target = user.buffer.bytes().subspan(100, 5);
  ASSERT_EQ(user.client.read(user.slot(), {}, target, user.record()), 0);
  const Request request = next_request();
  const BufferDescriptor whole = user.buffer.descriptor();
  EXPECT_EQ(BufferDescriptor::parse(whole.token()), whole);
  EXPECT_EQ(request.target(), (BufferDescriptor{whole.address + 100, 5, whole.key}));
  std::ranges::copy(bytes_of("hello"), request.data().begin());
  resp_rdma(request, 0);
  EXPECT_EQ(next_status(user), 0);
  EXPECT_EQ(text_of(user.buffer.bytes().subspan(99, 7)), std::string_view("\0hello\0", 7));
}

// "0123456789" in a file that is mapped.
MappedBytes mapped_digits() {
  const auto file = std::make_shared<Fd>(memfd_create("digits", MFD_CLOEXEC));
  EXPECT_EQ(write(file->get(), "0123456789", 10), 10);
  void* page = mmap(nullptr, 10, PROT_READ, MAP_SHARED, file->get(), 0);
  return {.bytes = {static_cast<const std::byte*>(page), 10},
          .file = file->get(),
          .keeper = std::shared_ptr<void>(page, [file](void* start) { munmap(start, 10); })};
}

TEST_F(Transport, AReadIsAnsweredFromAMappedFile) {
  for (const bool checksum : {false, true}) {
    TestClient& user = connect({.checksum = checksum});
    const Bytes target = user.buffer.bytes().first(4);
    ASSERT_EQ(user.client.read(user.slot(), {}, target, user.record()), 0);
    const Request request = next_request();
    EXPECT_FALSE(checksum && request.prefers_mapped());
    MappedBytes part = mapped_digits();
    EXPECT_EQ(resp_mapped(request, part), EINVAL);
    part.offset = 3;
    part.bytes = part.bytes.subspan(3, 4);
    EXPECT_EQ(resp_mapped(request, part), 0);
    EXPECT_EQ(resp_mapped(request, std::move(part)), EALREADY);
    EXPECT_EQ(next_status(user), 0);
    EXPECT_EQ(text_of(target), "3456");
  }
}

TEST_F(Transport, AMappedFileThatIsCutShortFailsTheReadOrItsPath) {
  TestClient& user = connect();
  service.handler = [](Request request) {
    const MappedBytes digits = mapped_digits();
    EXPECT_EQ(ftruncate(digits.file, 0), 0);
    return resp_mapped(request, digits);
  };
  ASSERT_EQ(user.client.read(user.slot(), {}, user.buffer.bytes().first(10), user.record()), 0);
  EXPECT_NE(next_status(user), 0);
}

TEST_F(Transport, AConsumerGetsEachGoodReadsOwnBytesBeforeItEnds) {
  for (const bool checksum : {false, true}) {
    TestClient& user = connect({.checksum = checksum});
    const std::array<std::size_t, 3> sizes{kLimits.max_io_size, 7, 4096};
    std::array<std::string, 3> consumed;
    std::vector<Request> requests;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const Bytes room = user.buffer.bytes().subspan(i * kLimits.max_io_size, sizes[i]);
      const auto consume = [&, i](ConstBytes bytes) { consumed[i] += text_of(bytes); };
      const auto done = [&, i](int status) {
        EXPECT_EQ(consumed[i], std::string(status == 0 ? sizes[i] : 0, "abc"[i]));
        user.statuses.push_back(status);
      };
      ASSERT_EQ(user.client.read(user.slot(), {}, room, consume, done), 0);
      requests.push_back(next_request());
      std::ranges::fill(requests[i].data(), bytes_of("abc")[i]);
    }
    resp_rdma(requests[1], 0);
    resp_rdma(requests[2], EIO);
    resp_rdma(requests[0], 0);
    for (const int status : {0, EIO, 0}) EXPECT_EQ(next_status(user), status);
  }
}

TEST(BufferToken, BadOnesAreRefused) {
  for (const char* token : {"", "1:2", "1:2:3:4", "x:2:3", "1:100000000:3", "1:2:", " 1:2:3"}) {
    EXPECT_FALSE(BufferDescriptor::parse(token)) << token;
  }
}

TEST_F(Transport, AFailedReadLeavesTheBufferAlone) {
  TestClient& user = connect();
  ASSERT_EQ(user.client.read(user.slot(), {}, user.buffer.bytes().first(4), user.record()), 0);
  const Request request = next_request();
  std::ranges::fill(request.data(), std::byte{'s'});
  resp_rdma(request, EIO);
  EXPECT_EQ(next_status(user), EIO);
  EXPECT_EQ(user.buffer.bytes()[0], std::byte{0});
}

TEST_F(Transport, ASessionNeverSeesAnotherOnesSlots) {
  TestClient& first = connect();
  std::ranges::fill(first.buffer.bytes(), std::byte{'s'});
  service.handler = [](Request request) { return resp_rdma(request, 0); };
  first.write("", 4096);
  EXPECT_EQ(next_status(first), 0);
  TestClient& second = connect();
  second.client.read(second.slot(), {}, second.buffer.bytes().first(4096), second.record());
  EXPECT_EQ(next_status(second), 0);
  EXPECT_EQ(std::ranges::count(second.buffer.bytes(), std::byte{'s'}), 0);
}

TEST_F(Transport, AHandlersErrorIsTheRequestsStatus) {
  TestClient& user = connect();
  const std::vector<std::pair<std::function<int(Request)>, int>> cases{
      {[](Request) { return ENOSPC; }, ENOSPC},
      {[](Request) { return -ENOSPC; }, ENOSPC},
      {[](Request) { return kMaxStatus + 1; }, EIO},
      {[](Request) -> int { throw Error(EDOM, "test"); }, EDOM},
      {[](Request) -> int { throw std::logic_error("test"); }, EIO}};
  for (const auto& [handler, status] : cases) {
    service.handler = handler;
    ASSERT_EQ(user.write(""), 0);
    EXPECT_EQ(next_status(user), status);
  }
}

TEST_F(Transport, ThreadsRaceToAnswerAndExactlyOneWins) {
  TestClient& user = connect();
  for (int round = 0; round < 20; ++round) {
    user.write("");
    const Request request = next_request();
    std::atomic<int> wins = 0;
    const auto answer = [&] { wins += resp_rdma(request, EDOM) == 0 ? 1 : 0; };
    const std::jthread one(answer);
    std::jthread(answer).join();
    EXPECT_EQ(next_status(user), EDOM);
    await([&] { return wins == 1; });
  }
}

TEST_F(Transport, AnsweringTwiceDoesNotTouchTheSlotsNextRequest) {
  TestClient& user = connect();
  user.write("first");
  const Request first = next_request();
  resp_rdma(first, 0);
  EXPECT_EQ(next_status(user), 0);
  user.write("second");
  const Request second = next_request();
  EXPECT_EQ(resp_rdma(first, EIO), EALREADY);
  EXPECT_TRUE(first.header().empty());
  EXPECT_EQ(resp_rdma(Request(), 0), EALREADY);
  EXPECT_EQ(resp_rdma(second, 0), 0);
  EXPECT_EQ(next_status(user), 0);
}

TEST_F(Transport, ARequestThatOutlivesItsServerIsEnded) {
  connect().write("");
  const Request request = next_request();
  server.reset();
  EXPECT_EQ(service.events.back(), "disconnected with state 42");
  EXPECT_EQ(resp_rdma(request, 0), EALREADY);
}

TEST_F(Transport, TheQueueDepthBoundsSlotsAndAFreeOneIsAnnounced) {
  TestClient& user = connect();
  EXPECT_EQ(user.client.limits(), kLimits);
  for (std::uint32_t i = 0; i < kLimits.queue_depth; ++i) ASSERT_EQ(user.write(""), 0);
  EXPECT_FALSE(user.client.take_slot());
  resp_rdma(next_request(), 0);
  await([&] { return user.slot_notices == 1; });
  EXPECT_TRUE(user.client.take_slot());
}

TEST_F(Transport, BadRequestsFailAtTheCallAndCostNoSlot) {
  TestClient& user = connect();
  std::array<std::byte, 8> unregistered{};
  for (std::uint32_t i = 0; i <= kLimits.queue_depth; ++i) {
    EXPECT_EQ(user.write(std::string(kMaxHeaderSize + 1, 'h')), EMSGSIZE);
    EXPECT_EQ(user.write("", kLimits.max_io_size + 1), EMSGSIZE);
    EXPECT_EQ(user.client.read(user.slot(), {}, unregistered, user.record()), EFAULT);
    EXPECT_EQ(user.client.read(user.slot(), {}, {}, nullptr), EINVAL);
  }
  const Slot slot = user.slot();
  EXPECT_EQ(user.client.write(slot, {}, {}, user.record()), 0);
  EXPECT_EQ(user.client.write(slot, {}, {}, user.record()), EINVAL);
}

TEST_F(Transport, ABufferLastsUntilItsRequestHasEnded) {
  TestClient& user = connect();
  user.client.read(user.slot(), {}, user.buffer.bytes().first(4096), user.record());
  user.buffer = {};
  resp_rdma(next_request(), 0);
  EXPECT_EQ(next_status(user), 0);
}

TEST_F(Transport, MessagesGoBothWaysWhileEverySlotIsTaken) {
  TestClient& user = connect();
  for (std::uint32_t i = 0; i < kLimits.queue_depth; ++i) user.write("");
  const std::string filler(kMaxMessageSize - 2, '.');
  const std::array parts{bytes_of("<"), bytes_of(filler), bytes_of(">")};
  EXPECT_EQ(user.client.send(parts), 0);
  EXPECT_EQ(service.sessions[0].send(parts), 0);
  await([&] { return !service.messages.empty() && !user.messages.empty(); });
  EXPECT_EQ(service.messages, std::vector{"<" + filler + ">"});
  EXPECT_EQ(user.messages, service.messages);

  const std::array too_long{bytes_of(filler), bytes_of("...")};
  EXPECT_EQ(user.client.send(too_long), EMSGSIZE);
  EXPECT_EQ(service.sessions[0].send(too_long), EMSGSIZE);
}

TEST_F(Transport, MessagesThatCannotLeaveAreRefusedAndTheRestArriveInOrder) {
  TestClient& user = connect();
  std::size_t sent = 0;
  const auto text = [](std::size_t number) {
    return std::to_string(number) + std::string(1000, ' ');
  };
  while (sent < 100'000 && user.client.send(std::array{bytes_of(text(sent))}) == 0) ++sent;
  EXPECT_EQ(user.client.send(std::array{bytes_of("one more")}), ENOBUFS);
  await([&] { return service.messages.size() == sent; });
  for (std::size_t i = 0; i < sent; ++i) ASSERT_EQ(service.messages[i], text(i));
}

TEST_F(Transport, ARetryWaitsUntilTheServiceHasEndedTheOriginal) {
  TestClient& user = connect({.paths = {uri, uri + "?standby"}});
  user.write("once");
  const Request original = next_request();
  user.client.disconnect_path(user.client.paths()[0].id);
  // A later request overtakes it, so the fence has reached the server, and stalls nothing else.
  user.write("later");
  const Request later = next_request();
  EXPECT_EQ(text_of(later.header()), "later");
  resp_rdma(later, 0);
  EXPECT_EQ(next_status(user), 0);
  EXPECT_TRUE(service.requests.empty());

  resp_rdma(original, EDOM);
  const Request retry = next_request();
  EXPECT_EQ(text_of(retry.header()), "once");
  resp_rdma(retry, 0);
  EXPECT_EQ(next_status(user), 0);
  EXPECT_EQ(user.client.paths()[1].stats.failovers, 1U);
}

}  // namespace
}  // namespace farblk
