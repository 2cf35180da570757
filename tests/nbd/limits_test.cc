// A silent or greedy client gets only so much, and keeps nobody else out.
#include "block/connection_buffers.h"
#include "nbd/transmission.h"
#include "tests/nbd/fixture.h"

namespace farblk::nbd {
namespace {

class NbdLimits : public ServerFixture {
 protected:
  void TearDown() override {
    ServerFixture::TearDown();
    EXPECT_EQ(arena.in_use(), 0);
  }
  void share_buffers() {
    disk = std::make_shared<test::MemoryDisk>(loop, contents.bytes(), &arena);
  }

  Region pages{kMaxTransfer};
  Arena arena{pages.bytes()};
};

TEST_F(NbdLimits, AHandshakeHasATimeLimit) {
  start({.handshake_time = std::chrono::milliseconds(20)});
  EXPECT_LE(connect().receive(100).size(), sizeof(Greeting));
}

TEST_F(NbdLimits, SilentConnectionsMakeWayForNewOnes) {
  start({.max_handshakes = 2});
  RawClient oldest = connect();
  oldest.receive<Greeting>();
  RawClient second = connect();
  second.receive<Greeting>();
  EXPECT_EQ(open().write(0, "in"), 0);
  EXPECT_TRUE(oldest.sees_end());
}

TEST_F(NbdLimits, ConnectionsBeyondALimitAreToldSo) {
  for (const ServerOptions& options :
       {ServerOptions{.max_connections = 1}, ServerOptions{.max_connections_per_address = 1}}) {
    start(options);
    RawClient first = open();
    wait_for([&] { return server->client_count() == 1; });
    RawClient second = connect();
    second.greet();
    const auto refusal = second.ask(Option::go, RawClient::naming("disk")).back();
    EXPECT_EQ(refusal.type, OptionReply::policy);
    EXPECT_NE(refusal.data.find("limit of 1 connections"), std::string::npos);
    first.socket.reset();
    wait_for([&] { return server->client_count() == 0; });
    EXPECT_EQ(second.result_of(Option::go, RawClient::naming("disk")), OptionReply::ack);
    shut_down();
  }
}

TEST_F(NbdLimits, RequestsBeyondTheLimitWaitTheirTurn) {
  start();
  RawClient client = open();
  disk->hold = true;
  constexpr std::size_t kCount = Transmission::kMaxRequests + 100;
  for (std::size_t i = 0; i < kCount; ++i) client.request(Command::flush, 0, 0);
  wait_for([&] { return disk->submitted >= Transmission::kMaxRequests; });
  EXPECT_EQ(open("view").write(0, "x"), EPERM);
  EXPECT_EQ(disk->submitted, Transmission::kMaxRequests);
  disk->release();
  for (std::size_t i = 0; i < kCount; ++i) ASSERT_EQ(client.answer(), 0);
}

TEST_F(NbdLimits, AClientThatDoesNotReadHoldsOnlyItsBudget) {
  share_buffers();
  start();
  RawClient greedy = open();
  for (int i = 0; i < 200; ++i) greedy.request(Command::read, 0, 1 << 20);
  wait_for([&] { return arena.in_use() >= Transmission::kBudget; });
  RawClient modest = open();
  EXPECT_EQ(modest.write(0, std::string(1 << 20, 'x')), 0);
  EXPECT_LE(arena.in_use(), Transmission::kBudget);
}

TEST_F(NbdLimits, OnlyLargeRequestsWaitWhileOthersHoldAllTheMemory) {
  start({.max_buffered_bytes = 1 << 20});
  RawClient deaf = open();
  deaf.request(Command::read, 0, kMaxTransfer);
  wait_for([&] { return disk->submitted == 1; });

  RawClient large = open();
  large.request(Command::read, 0, 1 << 20);
  EXPECT_EQ(open().write(0, "small"), 0);
  EXPECT_EQ(disk->submitted, 2);
  deaf.socket.reset();
  EXPECT_EQ(large.answer(), 0);
}

TEST_F(NbdLimits, ClientsTakeTurnsAtASharedArena) {
  share_buffers();
  start();
  RawClient first = open();
  RawClient second = open();
  first.request(Command::read, 0, kMaxTransfer);
  wait_for([&] { return disk->submitted == 1; });
  second.send_write(0, "mine");
  wait_for([&] { return arena.has_waiters(); });
  EXPECT_EQ(first.answer(), 0);
  EXPECT_EQ(first.receive(kMaxTransfer).size(), kMaxTransfer);
  EXPECT_EQ(second.answer(), 0);
}

TEST_F(NbdLimits, AStalledClientLosesBuffersThatOthersWaitFor) {
  share_buffers();
  start();
  RawClient stalled = open();
  stalled.request(Command::write, 0, kMaxTransfer);
  wait_for([&] { return arena.in_use() == kMaxTransfer; });
  EXPECT_EQ(open().write(0, "mine"), 0);
  EXPECT_TRUE(stalled.sees_end());
}

}  // namespace
}  // namespace farblk::nbd
