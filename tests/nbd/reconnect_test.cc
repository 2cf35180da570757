// No ghost writes: what a dead connection wrote never lands on top of a newer write.
#include <future>

#include "core/loop/worker.h"
#include "tests/nbd/fixture.h"

namespace farblk::nbd {
namespace {

class NbdReconnect : public ServerFixture {
 protected:
  // The first connection gets a disk of its own on the same contents, so that it alone can stick.
  void SetUp() override {
    slow->hold = true;
    open_disk = [this](EventLoop&) { return std::exchange(is_first, false) ? slow : disk; };
  }
  void TearDown() override {
    slow->release();
    ServerFixture::TearDown();
  }

  // Reads are never held, so once one is answered the write before it has been looked at.
  void expect_write_to_wait(RawClient& client, const std::string& data) {
    client.send_write(0, data);
    EXPECT_EQ(client.read(1 << 20, 1), std::string(1, 0));
    EXPECT_NE(stored(0, data.size()), data);
  }

  std::shared_ptr<test::MemoryDisk> slow =
      std::make_shared<test::MemoryDisk>(loop, contents.bytes());
  bool is_first = true;
};

TEST_F(NbdReconnect, NewWritesWaitForAStartedWriteOfADeadConnection) {
  start();
  RawClient old = open();
  old.send_write(0, "old");
  wait_for([&] { return slow->submitted == 1; });
  old.socket.reset();

  RawClient fresh = open();
  expect_write_to_wait(fresh, "new");
  slow->release();
  EXPECT_EQ(fresh.answer(), 0);
  EXPECT_EQ(stored(0, 3), "new");
}

TEST_F(NbdReconnect, TheSameHoldsAfterARequestToDisconnect) {
  start();
  RawClient old = open();
  old.send_write(0, "old");
  old.request(Command::disconnect, 0, 0);
  wait_for([&] { return slow->submitted == 1; });
  old.socket.reset();

  RawClient fresh = open();
  expect_write_to_wait(fresh, "new");
  slow->release();
  EXPECT_EQ(fresh.answer(), 0);
  EXPECT_EQ(stored(0, 3), "new");
}

TEST_F(NbdReconnect, UnreadWritesOfADeadConnectionAreDropped) {
  start();
  RawClient old = open();
  old.request(Command::read, 0, kMaxTransfer);  // Leaves no room for what follows.
  wait_for([&] { return slow->submitted == 1; });
  old.send_write(0, "old");
  old.socket.reset();

  RawClient fresh = open();
  EXPECT_EQ(fresh.write(0, "new"), 0);
  slow->release();
  wait_for([&] { return server->client_count() == 1; });
  EXPECT_EQ(slow->submitted, 1);
  EXPECT_EQ(stored(0, 3), "new");
}

TEST_F(NbdReconnect, AClientThatSaysGoodbyeAndClosesItsHalfIsServedToTheEnd) {
  start();
  RawClient client = open();
  client.request(Command::read, 0, kMaxTransfer);
  wait_for([&] { return slow->submitted == 1; });
  client.send_write(0, "last");
  client.request(Command::disconnect, 0, 0);
  shutdown(client.socket.get(), SHUT_WR);

  slow->error = EIO;  // Spares the test the read's data.
  slow->release();
  slow->error = 0;
  EXPECT_EQ(client.answer(), EIO);
  EXPECT_EQ(client.answer(), 0);
  EXPECT_TRUE(client.sees_end());
  EXPECT_EQ(stored(0, 4), "last");
}

TEST_F(NbdReconnect, MoreWritesThanFitAtOnceLandBeforeThoseOfTheNextClient) {
  constexpr std::size_t kWrites = 3000;
  start();
  RawClient old = open();
  for (std::size_t i = 0; i < kWrites; ++i) old.send_write(i * 3, "old");
  old.request(Command::disconnect, 0, 0);
  old.socket.reset();

  RawClient fresh = open();
  fresh.send_write((kWrites - 1) * 3, "new");
  slow->release();
  EXPECT_EQ(fresh.answer(), 0);
  EXPECT_EQ(slow->submitted, kWrites);
  EXPECT_EQ(stored((kWrites - 2) * 3, 6), "oldnew");
}

TEST_F(NbdReconnect, AClientThatSaysGoodbyeAndNeverReadsHoldsNobodyUpForGood) {
  start();
  slow->release();
  RawClient deaf = open();
  deaf.request(Command::read, 0, kMaxTransfer);
  deaf.send_write(0, "last");
  deaf.request(Command::disconnect, 0, 0);
  shutdown(deaf.socket.get(), SHUT_WR);
  EXPECT_EQ(open().write(0, "n"), 0);
  EXPECT_EQ(stored(0, 4), "nast");
}

TEST_F(NbdReconnect, NewWritesWaitForAThreadThatHasNotSeenTheHangUpYet) {
  Worker busy("busy");
  Worker idle("idle");
  open_disk = [this](EventLoop& own) {
    return std::make_shared<test::MemoryDisk>(own, contents.bytes());
  };
  start({.workers = {&busy.loop(), &idle.loop()}});
  RawClient old = open();
  EXPECT_EQ(old.write(0, "one"), 0);

  std::promise<void> stuck;
  std::promise<void> freed;
  busy.loop().post([&] {
    stuck.set_value();
    freed.get_future().wait();
  });
  stuck.get_future().wait();
  old.send_write(0, "old");
  old.socket.reset();

  RawClient fresh = open();
  expect_write_to_wait(fresh, "new");
  freed.set_value();
  EXPECT_EQ(fresh.answer(), 0);
  wait_for([&] { return server->client_count() == 1; });
  EXPECT_EQ(fresh.read(0, 3), "new");
  shut_down();
  server.reset();
}

}  // namespace
}  // namespace farblk::nbd
