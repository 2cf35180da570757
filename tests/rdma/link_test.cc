// Both kinds of RDMA link keep the promises of transport/link.h, on the guest's Soft-RoCE.
#include <gtest/gtest.h>

#include <algorithm>

#include "core/system.h"
#include "protocol/rnbd.h"
#include "transport/rdma/rdma_network.h"
#include "transport/rdma/server_link.h"

namespace farblk::rdma {
namespace {

constexpr Limits kLinkLimits{.queue_depth = 32, .max_io_size = 64 << 10};

template <class Events>
struct Recorder : Events {
  void on_heartbeat_answered() override { ++heartbeats; }
  void on_control(ConstBytes message) override { messages.emplace_back(text_of(message)); }
  void on_failed(const Error& error) override { failure = error; }

  int heartbeats = 0;
  std::vector<std::string> messages;
  std::optional<Error> failure;
};

struct ClientRecorder final : Recorder<ClientLinkEvents> {
  void on_resolved() override {}
  void on_connected(const Welcome& said) override { welcome = said; }
  void on_refused(const Refusal& said) override { refusal = said; }
  void on_response(const LinkResponse& response) override { responses.push_back(response); }

  std::optional<Welcome> welcome;
  std::optional<Refusal> refusal;
  std::vector<LinkResponse> responses;
};

struct ServerRecorder final : Recorder<ServerLinkEvents> {
  void on_request(const LinkRequest& request) override {
    requests.push_back(request);
    headers.emplace_back(text_of(request.header));
  }

  std::vector<LinkRequest> requests;
  std::vector<std::string> headers;
};

class RdmaLink : public testing::TestWithParam<std::string> {
 protected:
  bool becomes(const std::function<bool()>& condition) {
    return loop_.run_until(condition, std::chrono::seconds(30));
  }

  void dial() {
    listening_.incoming = [this](auto incoming) { incoming_ = std::move(incoming); };
    listener_ = rdma_network().listen(loop_, Uri::parse(GetParam() + "://192.0.2.1:0"), listening_);
    dial(listener_->uri());
    ASSERT_TRUE(becomes([&] { return incoming_ || client_saw_.failure; }));
    ASSERT_TRUE(incoming_) << client_saw_.failure->what();
  }

  void dial(const Uri& uri) {
    const Hello hello{.version = version_,
                      .session = random_uuid(),
                      .session_name = "s",
                      .service = std::string(kBlockService),
                      .private_data = "hello"};
    client_ = rdma_network().dial(loop_, uri, {hello}, client_saw_);
    client_->add_memory(memory_);
  }

  void connect(std::uint32_t features = 0) {
    ASSERT_NO_FATAL_FAILURE(dial());
    server_ = incoming_->accept(
        loop_, {.features = features, .limits = kLinkLimits, .private_data = "welcome"},
        server_saw_);
    ASSERT_TRUE(becomes([&] { return client_saw_.welcome || client_saw_.refusal; }));
  }

  Bytes buffer(std::uint32_t slot, std::size_t size = kLinkLimits.max_io_size) {
    return memory_->bytes().subspan(std::size_t{slot} * kLinkLimits.max_io_size, size);
  }
  static bool is_all(ConstBytes bytes, int value) {
    return std::ranges::count(bytes, std::byte(value)) == std::ssize(bytes);
  }
  Endpoint& server_endpoint() { return dynamic_cast<RdmaServerLink&>(*server_).endpoint(); }

  std::uint8_t version_ = kProtocolVersion;  // With 0, each end takes the other for a kernel.
  SystemLoop loop_;
  std::shared_ptr<const Region> memory_ =
      std::make_shared<Region>(std::size_t{kLinkLimits.queue_depth} * kLinkLimits.max_io_size);
  ListenParameters listening_{.server = {.limits = kLinkLimits},
                              .backlog = 16,
                              .registered_bytes = std::make_shared<std::atomic<std::uint64_t>>()};
  ClientRecorder client_saw_;
  ServerRecorder server_saw_;
  std::unique_ptr<LinkListener> listener_;
  std::unique_ptr<Incoming> incoming_;
  std::unique_ptr<ServerLink> server_;
  std::unique_ptr<ClientLink> client_;
};

TEST_P(RdmaLink, CarriesTheGreetingsAndHeartbeatsBothWays) {
  ASSERT_NO_FATAL_FAILURE(connect());
  EXPECT_EQ(incoming_->hello().private_data, "hello");
  EXPECT_EQ(client_saw_.welcome.value().private_data, "welcome");
  EXPECT_EQ(client_->info().device, "rxe0");
  EXPECT_EQ(server_->info().peer_address, "192.0.2.1");
  client_->send_heartbeat();
  server_->send_heartbeat();
  EXPECT_TRUE(becomes([&] { return client_saw_.heartbeats == 1 && server_saw_.heartbeats == 1; }));
}

TEST_P(RdmaLink, CarriesDataStatusAndChecksums) {
  ASSERT_NO_FATAL_FAILURE(connect(kFeatureChecksum));
  const std::string longest(kMaxHeaderSize, 'h');
  std::ranges::fill(buffer(0), std::byte{1});
  client_->submit({0, Direction::write, bytes_of(longest), buffer(0), 100});
  client_->submit({1, Direction::read, bytes_of("read"), buffer(1), 101});
  client_->submit({2, Direction::read, {}, buffer(2, 1), 102});
  client_->submit({3, Direction::read, {}, {}, 103});
  ASSERT_TRUE(becomes([&] { return server_saw_.requests.size() == 4; }));
  EXPECT_EQ(server_saw_.headers, (std::vector<std::string>{longest, "read", "", ""}));
  EXPECT_TRUE(is_all(server_saw_.requests[0].data, 1));
  EXPECT_TRUE(is_all(server_saw_.requests[1].data, 0));
  for (const LinkRequest& request : server_saw_.requests) {
    std::ranges::fill(request.data, std::byte{2});
    server_->respond({request.slot, request.slot == 2 ? kMaxStatus : 0, request.checksum + 100});
  }
  ASSERT_TRUE(becomes([&] { return client_saw_.responses.size() == 4; }));
  EXPECT_TRUE(is_all(buffer(1), 2));
  EXPECT_TRUE(is_all(buffer(2), 0)) << "a failed read brings no data";
  EXPECT_EQ(client_saw_.responses[2].status, kMaxStatus);
  for (const LinkResponse& response : client_saw_.responses) {
    EXPECT_EQ(response.checksum, 200 + response.slot);
  }
}

TEST_P(RdmaLink, AFullQueueCostsOneDoorbellAndOneWorkRequestEach) {
  ASSERT_NO_FATAL_FAILURE(connect());
  constexpr std::uint32_t kDepth = kLinkLimits.queue_depth;
  constexpr std::uint32_t kRounds = 10;  // Enough to go round every ring.
  const LinkInfo client_before = client_->info();
  const LinkInfo server_before = server_->info();
  for (std::uint32_t round = 1; round <= kRounds; ++round) {
    for (std::uint32_t slot = 0; slot < kDepth; ++slot) {
      client_->submit({slot, Direction::read, {}, buffer(slot, 512)});
    }
    ASSERT_TRUE(becomes([&] { return server_saw_.requests.size() == round * kDepth; }));
    for (std::uint32_t slot = 0; slot < kDepth; ++slot) server_->respond({slot});
    ASSERT_TRUE(becomes([&] { return client_saw_.responses.size() == round * kDepth; }));
  }
  EXPECT_EQ(client_->info().work_requests - client_before.work_requests, kRounds * kDepth);
  EXPECT_EQ(server_->info().work_requests - server_before.work_requests, kRounds * kDepth);
  EXPECT_EQ(server_->info().doorbells - server_before.doorbells, kRounds);
}

TEST_P(RdmaLink, ControlMessagesArriveInOrderUntilTooManyWait) {
  ASSERT_NO_FATAL_FAILURE(connect());
  std::vector<std::string> sent;
  for (;;) {
    std::string message = std::to_string(sent.size());
    if (sent.size() % 16 == 0) message.resize(kMaxControlSize, '.');
    if (!client_->send_control(bytes_of(message))) break;
    ASSERT_TRUE(server_->send_control(bytes_of(message)));
    sent.push_back(message);
  }
  EXPECT_GE(sent.size(), 100U);
  EXPECT_TRUE(
      becomes([&] { return server_saw_.messages == sent && client_saw_.messages == sent; }));
}

TEST_P(RdmaLink, AMessageSentWhileAcceptingArrives) {
  ASSERT_NO_FATAL_FAILURE(dial());
  server_ = incoming_->accept(loop_, {.limits = kLinkLimits}, server_saw_);
  server_->send_control(bytes_of("early"));
  EXPECT_TRUE(becomes([&] { return client_saw_.welcome && client_saw_.messages.size() == 1; }));
}

TEST_P(RdmaLink, ARefusalArrivesWhole) {
  ASSERT_NO_FATAL_FAILURE(dial());
  incoming_->reject(loop_, {RefusalCode::name_in_use, std::string(500, 'm'), "details"});
  incoming_.reset();
  ASSERT_TRUE(becomes([&] { return client_saw_.refusal.has_value(); }));
  EXPECT_EQ(client_saw_.refusal->message.size(), 500U);
  EXPECT_EQ(client_saw_.refusal->details, "details");
}

TEST_P(RdmaLink, APathBeyondTheMemoryBudgetIsRefused) {
  *listening_.registered_bytes = listening_.server.max_registered_bytes - 1;
  ASSERT_NO_FATAL_FAILURE(connect());
  EXPECT_EQ(client_saw_.refusal.value().code, RefusalCode::out_of_resources);
  ASSERT_TRUE(becomes([&] { return server_saw_.failure.has_value(); }));
  EXPECT_EQ(server_saw_.failure->code(), ENOMEM);
}

TEST_P(RdmaLink, AfterCloseNothingReachesTheBuffersAndTheBudgetComesBack) {
  ASSERT_NO_FATAL_FAILURE(connect());
  client_->submit({0, Direction::read, {}, buffer(0)});
  ASSERT_TRUE(becomes([&] { return server_saw_.requests.size() == 1; }));
  EXPECT_GT(*listening_.registered_bytes, 0U);
  client_->close();
  bool has_stopped = false;
  const auto stop = client_->pending_stop([&] { has_stopped = true; });
  ASSERT_TRUE(becomes([&] { return has_stopped; }));
  std::ranges::fill(server_saw_.requests[0].data, std::byte{9});
  server_->respond({0});
  ASSERT_TRUE(becomes([&] { return server_saw_.failure && *listening_.registered_bytes == 0; }));
  EXPECT_TRUE(is_all(buffer(0), 0));
  EXPECT_TRUE(is_all(server_saw_.requests[0].data, 9)) << "the slots outlive the connection";
  EXPECT_FALSE(client_saw_.failure);
}

TEST_P(RdmaLink, APortWithNoListenerIsAFailureAndNoRefusal) {
  dial(Uri::parse(GetParam() + "://192.0.2.1:9"));
  ASSERT_TRUE(becomes([&] { return client_saw_.failure.has_value(); }));
  EXPECT_EQ(client_saw_.failure->code(), ECONNREFUSED);
}

TEST_P(RdmaLink, TheClientDropsAServerThatMisbehaves) {
  const std::vector<Send> breaches{
      {.immediate = rtrs::response_immediate(1, 0, false)},     // An idle slot.
      {.immediate = rtrs::response_immediate(9999, 0, false)},  // No slot at all.
      {.immediate = rtrs::response_immediate(0, 0, true)},      // No invalidation was asked for.
      {.immediate = rtrs::response_immediate(0, 0, false)},     // The checksum is missing.
      {.immediate = 0xF0000000},
      {.opcode = IBV_WR_SEND}};
  for (const Send& work : breaches) {
    SCOPED_TRACE(work.immediate);
    incoming_.reset();
    server_.reset();
    client_saw_ = {};
    server_saw_ = {};
    ASSERT_NO_FATAL_FAILURE(connect(kFeatureChecksum));
    client_->submit({0, Direction::read, {}, buffer(0)});
    server_endpoint().send(server_endpoint().path().connections.back(), work);
    ASSERT_TRUE(becomes([&] { return client_saw_.failure.has_value(); }));
    EXPECT_EQ(client_saw_.failure->code(), EPROTO);
    EXPECT_TRUE(client_saw_.responses.empty());
  }
}

class KernelLikeServer : public RdmaLink {
 protected:
  void SetUp() override {
    version_ = 0;
    ASSERT_NO_FATAL_FAILURE(dial());
    server_ = incoming_->accept(loop_, {.limits = kLinkLimits}, server_saw_);
    ASSERT_TRUE(becomes([&] { return server_saw_.requests.size() == 1; }));
    EXPECT_FALSE(client_saw_.welcome) << "the full-size reply has not come yet";
    server_->respond({server_saw_.requests[0].slot});
    ASSERT_TRUE(becomes([&] { return client_saw_.welcome.has_value(); }));
  }
};

TEST_P(KernelLikeServer, IsTriedInASlotThatNoRequestGets) {
  EXPECT_GE(server_saw_.requests[0].data.size(), rtrs::kLargestPacket);
  EXPECT_GE(server_saw_.requests[0].slot, client_saw_.welcome.value().limits.queue_depth);
}

TEST_P(KernelLikeServer, ShowsACacheIfItLeavesTheFlagsAsItFindsThem) {
  const Bytes room = buffer(0, sizeof(rnbd::OpenReply));
  client_->submit({0, Direction::read, wire_bytes(rnbd::Open()), room});
  ASSERT_TRUE(becomes([&] { return server_saw_.requests.size() == 2; }));
  server_->respond({0});
  ASSERT_TRUE(becomes([&] { return client_saw_.responses.size() == 1; }));
  EXPECT_NE(wire_load<rnbd::OpenReply>(room).value().cache_policy & rnbd::kCacheIsVolatile, 0);
}

INSTANTIATE_TEST_SUITE_P(Links, KernelLikeServer, testing::Values("rdma"));
INSTANTIATE_TEST_SUITE_P(Links, RdmaLink, testing::Values("rdma", "verbs"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace farblk::rdma
