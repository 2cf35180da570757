// Whatever a client sends over RDMA, the daemon answers with an error or hangs up.
//
// The scenario that runs this starts the daemon at $FARBLK_TEST_URI, with the exports "scratch"
// (shared) and "sealed" (read-only), and checks those and the daemon afterwards.
#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>

#include "tests/rdma/raw_client.h"

namespace farblk::rdma {
namespace {

constexpr unsigned kGarbageSeed = 7;
constexpr std::uint32_t kBlock = 4096;
enum class BlockOperation : std::uint32_t { read = 0, write = 1, flush = 2, discard = 3 };

std::vector<std::byte> io_header(std::uint32_t device, BlockOperation operation,
                                 std::uint64_t sector, std::uint32_t size) {
  constexpr std::uint32_t kIo = 4;
  return Encoder()(kIo)(device)(sector)(operation)(size)(std::uint64_t{0}).take();
}

class MisbehavingClient : public testing::Test {
 protected:
  void SetUp() override {
    const char* uri = std::getenv("FARBLK_TEST_URI");
    ASSERT_NE(uri, nullptr);
    server_ = Uri::parse(uri);
    std::cout << "seed " << kGarbageSeed << "\n";
  }

  RawClient& client() { return clients_.emplace_back(loop_, server_); }
  RawClient& joined() {
    RawClient& raw = client();
    raw.join();
    return raw;
  }

  static std::uint32_t open(RawClient& raw, std::string_view name, bool for_writing) {
    constexpr std::uint32_t kOpen = 2;
    auto header =
        Encoder()(kOpen)(static_cast<std::uint16_t>(for_writing)).raw(bytes_of(name)).take();
    header.resize(264);
    raw.request(0, true, header, 56);
    EXPECT_EQ(raw.next_status(), 0);
    return wire_load<rtrs::U32>(raw.data().subspan(4)).value();
  }

  static int status_of(RawClient& raw, std::uint32_t device, BlockOperation operation,
                       std::uint64_t sector, std::uint32_t size = kBlock) {
    raw.request(0, operation == BlockOperation::read, io_header(device, operation, sector, size),
                operation == BlockOperation::discard ? 0 : kBlock);
    return raw.next_status().value();
  }

  std::vector<std::byte> garbage(std::size_t size) {
    std::vector<std::byte> bytes(size);
    for (std::byte& byte : bytes) byte = std::byte(random_() % 2 == 0 ? random_() % 6 : random_());
    return bytes;
  }

  SystemLoop loop_;
  Uri server_;
  std::mt19937 random_{kGarbageSeed};
  std::list<RawClient> clients_;
};

// The daemon allows two unfinished handshakes, and waits for them for longer than any test.
using CrowdedListener = MisbehavingClient;
TEST_F(CrowdedListener, DropsTheOldestHandshake) {
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(client().connect(0));
  EXPECT_TRUE(clients_.front().is_dropped());
  EXPECT_FALSE(joined().slots.empty());
}

TEST_F(MisbehavingClient, BadConnectRequestsAreRejectedWithAReason) {
  for (const std::size_t size : {0, 20, 56}) {
    EXPECT_FALSE(client().connect(garbage(size)));
    EXPECT_EQ(clients_.back().refusal.value().code, RefusalCode::version_mismatch);
  }
  EXPECT_FALSE(client().connect(0, 4096));
  EXPECT_EQ(clients_.back().refusal.value().code, RefusalCode::out_of_resources);
  EXPECT_FALSE(client().connect(1));
  EXPECT_EQ(clients_.back().refusal.value().code, RefusalCode::path_in_use);
}

TEST_F(MisbehavingClient, TruncatedAndOversizedGreetingsEndTheHandshake) {
  for (const std::size_t size : {0, 271, 6000}) {
    RawClient& raw = client();
    ASSERT_TRUE(raw.connect(0, 1));
    raw.send(0, {.opcode = IBV_WR_SEND}, std::vector<std::byte>(size));
    EXPECT_TRUE(raw.is_dropped());
  }
}

TEST_F(MisbehavingClient, ARequestBeforeTheGreetingEndsTheHandshake) {
  RawClient& raw = client();
  ASSERT_TRUE(raw.connect(0, 1));
  raw.send(0, {.immediate = 32});
  EXPECT_TRUE(raw.is_dropped());
}

TEST_F(MisbehavingClient, SilentConnectionsExpireAndKeepNobodyOut) {
  for (int i = 0; i < 200; ++i) ASSERT_TRUE(client().connect(0));
  open(joined(), "sealed", false);
  clients_.pop_back();
  for (RawClient& raw : clients_) EXPECT_TRUE(raw.is_dropped());
}

TEST_F(MisbehavingClient, MalformedRequestsEndThePath) {
  for (const std::uint32_t value : {0U, 0x0FFFFFFFU, 0x10000000U, 0xF0000000U}) {
    RawClient& raw = joined();
    raw.send(1, {.immediate = value});
    EXPECT_TRUE(raw.is_dropped());
    clients_.clear();
  }
}

TEST_F(MisbehavingClient, GarbageHeadersGetErrorsAndThePathLivesOn) {
  RawClient& raw = joined();
  const std::uint32_t device = open(raw, "sealed", false);
  for (int i = 0; i < 100; ++i) {
    auto header = garbage(random_() % 300);
    if (header.size() >= 2) header[1] = std::byte{0};  // Mostly types that exist.
    raw.request(0, random_() % 2 == 0, header, random_() % 2 * (random_() % kBlock));
    ASSERT_TRUE(raw.next_status());
  }
  EXPECT_EQ(status_of(raw, device, BlockOperation::read, 0), 0);
}

TEST_F(MisbehavingClient, ReusingASlotInFlightEndsThePath) {
  RawClient& raw = joined();
  const auto flush = io_header(open(raw, "scratch", true), BlockOperation::flush, 0, 0);
  for (int i = 0; i < 100; ++i) raw.request(1, true, flush, 0);
  EXPECT_TRUE(raw.is_dropped());
}

TEST_F(MisbehavingClient, AnotherSessionsHandleAndKeyAreUseless) {
  RawClient& owner = joined();
  const std::uint32_t device = open(owner, "scratch", true);
  RawClient& thief = joined();
  EXPECT_NE(status_of(thief, device, BlockOperation::read, 0), 0);
  thief.slots = owner.slots;
  thief.overwrite(0, 0, garbage(100));
  EXPECT_TRUE(thief.is_dropped());
  EXPECT_EQ(status_of(owner, device, BlockOperation::read, 0), 0);
}

TEST_F(MisbehavingClient, WritingPastTheLastSlotEndsThePath) {
  RawClient& raw = joined();
  raw.overwrite(0, raw.accepted.geometry.total_size() - 1, garbage(2));
  EXPECT_TRUE(raw.is_dropped());
}

TEST_F(MisbehavingClient, RangesThatWrapOrDisagreeFailAndReturnNoData) {
  RawClient& raw = joined();
  const std::uint32_t device = open(raw, "scratch", true);
  std::ranges::fill(raw.data(), std::byte{0xEE});
  for (const auto operation :
       {BlockOperation::write, BlockOperation::read, BlockOperation::discard}) {
    for (const std::uint64_t sector : {UINT64_MAX, UINT64_MAX / 512, std::uint64_t{1} << 55}) {
      EXPECT_NE(status_of(raw, device, operation, sector), 0);
    }
    EXPECT_NE(status_of(raw, device, operation, 0, UINT32_MAX - 511), 0);
  }
  EXPECT_EQ(std::ranges::count(raw.data(), std::byte{0xEE}), std::ssize(raw.data()));
  EXPECT_EQ(status_of(raw, device, BlockOperation::read, 0), 0);
}

// The daemon sees the header before, during or after the change, and must act on what it checked.
TEST_F(MisbehavingClient, AHeaderRewrittenInItsSlotGetsPastNoCheck) {
  RawClient& raw = joined();
  const std::uint32_t scratch = open(raw, "scratch", true);
  const std::uint32_t sealed = open(raw, "sealed", false);
  std::ranges::fill(raw.data(), std::byte{0xEE});
  const auto honest = io_header(scratch, BlockOperation::write, 0, kBlock);
  const std::array forged{io_header(sealed, BlockOperation::write, 0, kBlock),
                          io_header(scratch, BlockOperation::write, 1 << 30, kBlock),
                          io_header(scratch, BlockOperation::write, 0, 16 * kBlock)};
  for (std::size_t i = 0; i < 60; ++i) {
    raw.request(0, false, honest, kBlock);
    // Harmless rewrites first, to vary how late the forged one lands.
    for (std::size_t delay = 0; delay < i; ++delay) raw.overwrite(0, kBlock, honest);
    raw.overwrite(0, kBlock, forged[i % forged.size()]);
    ASSERT_TRUE(raw.next_status());
  }
  EXPECT_EQ(status_of(raw, scratch, BlockOperation::write, 0), 0);
  ASSERT_EQ(status_of(raw, sealed, BlockOperation::read, 0), 0);
  EXPECT_EQ(std::ranges::count(raw.data().first(kBlock), std::byte{0}), kBlock);
}

TEST_F(MisbehavingClient, AClientThatTakesNoAnswersIsDropped) {
  RawClient& raw = client();
  raw.join(false);
  raw.request(0, false, bytes_of("????"), 0);
  // The same request, which is refused at once, again and again.
  const Send again{.immediate = rtrs::request_immediate(raw.accepted.geometry, 0, 4)};
  for (int i = 0; i < 5000; ++i) raw.send(1, again);
  EXPECT_TRUE(raw.is_dropped());
}

}  // namespace
}  // namespace farblk::rdma
