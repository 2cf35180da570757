// The connection manager: listeners, refusals, and the life of a session.
#include "core/loop/worker.h"
#include "core/net/socket.h"
#include "core/system.h"
#include "tests/transport/fixture.h"

namespace farblk {
namespace {

std::vector<std::string> whole_life() {
  return {"connected", "disconnecting", "disconnected with state 42"};
}

TEST_F(Transport, BothEndsLearnWhoTheOtherIs) {
  TestClient& user =
      connect({.session_name = "mine", .private_data = std::string(kMaxPrivateDataSize, 'p')});
  const Session& session = service.sessions.at(0);
  EXPECT_EQ(session.name(), "mine");
  EXPECT_EQ(session.limits(), kLimits);
  EXPECT_EQ(session.peer().hostname, local_hostname());
  EXPECT_EQ(session.peer().address, Uri::parse(uri).host);
  EXPECT_EQ(text_of(session.private_data()), std::string(kMaxPrivateDataSize, 'p'));
  EXPECT_EQ(text_of(user.client.private_data()), "welcome");
  EXPECT_EQ(user.client.peer().hostname, local_hostname());

  ASSERT_EQ(user.events.size(), 2U);
  EXPECT_EQ(user.events[0].kind, PathEvent::Kind::resolved);
  EXPECT_EQ(user.events[0].path.device.empty(), uri.starts_with("tcp"));
  EXPECT_EQ(user.events[1].kind, PathEvent::Kind::connected);
}

TEST_F(Transport, DisconnectedComesOnlyAfterTheLastRequestHasEnded) {
  TestClient& user = connect();
  user.write("");
  const Request request = next_request();
  user.client.close();
  EXPECT_EQ(next_status(user), ESHUTDOWN);
  await([&] { return service.events.size() > 1; });
  EXPECT_EQ(service.events.back(), "disconnecting");
  EXPECT_EQ(resp_rdma(request, 0), 0);
  await([&] { return service.events.size() > 2; });
  server.reset();
  EXPECT_EQ(service.events, whole_life());
}

TEST_F(Transport, ClosedSessionsAnswerWithErrors) {
  TestClient& user = connect();
  const Slot slot = user.slot();
  user.client.close();
  user.client.close();
  await([&] { return service.events == whole_life(); });
  const std::array message{bytes_of("late")};
  EXPECT_EQ(user.client.write(slot, {}, {}, user.record()), ESHUTDOWN);
  EXPECT_EQ(user.client.send(message), ENOTCONN);
  EXPECT_FALSE(user.client.take_slot());
  EXPECT_THROW(user.client.add_path(uri), Error);

  Session session = service.sessions[0];
  server.reset();
  session.close();
  EXPECT_FALSE(session.is_open());
  EXPECT_EQ(session.send(message), ENOTCONN);
  EXPECT_EQ(session.state<int>(), nullptr);
  EXPECT_TRUE(session.paths().empty());
}

TEST_F(Transport, AClientMayBeDestroyedFromItsOwnCompletion) {
  TestClient& user = connect();
  service.handler = [](Request) { return EDOM; };
  int calls = 0;
  for (int i = 0; i < 2; ++i) {
    user.client.write(user.slot(), {}, {}, [&](int) {
      ++calls;
      clients.clear();
    });
  }
  await([&] { return service.events == whole_life(); });
  EXPECT_EQ(calls, 1);
}

TEST_F(Transport, AForgottenSessionFailsItsRequestsAndIsMadeAnew) {
  TestClient& user = connect();
  const Slot stale = user.slot();
  user.write("");
  const Request request = next_request();
  service.sessions[0].close();
  resp_rdma(request, 0);
  EXPECT_EQ(next_status(user), ECONNRESET);
  await([&] { return user.sessions == 2; });
  EXPECT_EQ(user.losses, 1);
  EXPECT_NE(user.find(PathEvent::Kind::disconnected), nullptr);
  EXPECT_EQ(user.client.write(stale, {}, {}, user.record()), ECONNRESET);
}

TEST_F(Transport, RequestsFailAtTheOutageLimit) {
  TestClient& user = connect({.outage_limit = std::chrono::milliseconds(100)});
  user.client.disconnect_path(user.client.paths()[0].id);
  EXPECT_EQ(user.write(""), 0);
  EXPECT_EQ(next_status(user), ETIMEDOUT);
  EXPECT_EQ(user.write(""), ETIMEDOUT);
}

TEST_F(Transport, UnregisteringEndsTheServicesSessions) {
  connect();
  bool done = false;
  server->unregister_service("test", [&] { done = true; });
  await([&] { return done; });
  EXPECT_EQ(service.events, whole_life());
  EXPECT_EQ(refusal_of().code, RefusalCode::unknown_service);
  EXPECT_THROW(server->unregister_service("test", nullptr), Error);
}

TEST_F(Transport, AServicesRefusalReachesTheClientWhole) {
  service.refusal = {RefusalCode::out_of_resources, "no\nroom", "try later"};
  EXPECT_EQ(to_string(refusal_of()), "out of resources: no\\x0aroom (try later)");
  EXPECT_TRUE(service.events.empty());
}

TEST_F(Transport, AListenerCanRejectByPrivateData) {
  start({}, {.screen = [](const Peer&, ConstBytes data) {
          return text_of(data) == "friend" ? std::nullopt
                                           : std::optional(Refusal{RefusalCode::not_allowed});
        }});
  EXPECT_EQ(refusal_of().code, RefusalCode::not_allowed);
  EXPECT_TRUE(connect({.private_data = "friend"}).client.is_connected());
}

TEST_F(Transport, LimitsRefuseWithTheirFigure) {
  for (const auto limit :
       {&ServerOptions::max_sessions, &ServerOptions::max_sessions_per_address}) {
    ServerOptions options;
    options.*limit = 1;
    start(options);
    connect();
    const Refusal refusal = refusal_of();
    EXPECT_EQ(refusal.code, RefusalCode::session_limit);
    EXPECT_EQ(refusal.details, "the limit is 1");
    clients.clear();
  }
  start({.max_paths_per_session = 1});
  EXPECT_EQ(refusal_of({.paths = {uri, uri}}).code, RefusalCode::out_of_resources);
}

TEST_F(Transport, ANameIsTakenOverOnlyByItsOwnerAndForGood) {
  const Uuid owner = random_uuid();
  TestClient& first = connect({.session_name = "n", .owner = owner});
  EXPECT_EQ(refusal_of({.session_name = "n"}).code, RefusalCode::name_in_use);
  EXPECT_EQ(refusal_of({.session_name = "n", .owner = random_uuid()}).code,
            RefusalCode::name_in_use);
  TestClient& second = connect({.session_name = "n", .owner = owner});
  await([&] {
    const auto& refusal = first.events.back().refusal;
    return refusal && refusal->code == RefusalCode::name_in_use;
  });
  EXPECT_EQ(second.find(PathEvent::Kind::disconnected), nullptr);
}

TEST_F(Transport, DestroyingAListenerLeavesSessionsAndFreesItsAddress) {
  TestClient& user = connect();
  listener.reset();
  TestClient& latecomer = dial();
  await([&] { return latecomer.find(PathEvent::Kind::failed) != nullptr; });
  user.write("");
  resp_rdma(next_request(), 0);
  EXPECT_EQ(next_status(user), 0);
  user.client.close();
  await([&] { return service.events == whole_life(); });
  listener.emplace(server->listen(uri, {.backlog = INT32_MAX}));
  EXPECT_EQ(listener->backlog(), clamp_backlog(INT32_MAX));
  EXPECT_LT(listener->backlog(), INT32_MAX);
  await([&] { return latecomer.sessions == 1; });
}

TEST_F(Transport, BadParametersAreErrorsAtTheCall) {
  const std::vector<ClientOptions> cases{
      {.paths = {uri}},
      {.service = "test"},
      {.service = "test", .paths = {"nonsense"}},
      {.service = "test", .paths = {"nbd://localhost"}},
      {.service = "test", .paths = {"tcp://localhost:0"}},
      {.service = "test", .paths = {"tcp://localhost?typo"}},
      {.service = "test", .paths = {uri}, .session_name = "a.b"},
      {.service = "test",
       .paths = {uri},
       .private_data = std::string(kMaxPrivateDataSize + 1, 'p')},
      {.service = "test", .paths = {uri}, .path_timeout = {}}};
  for (const ClientOptions& options : cases) EXPECT_THROW(Client(loop, options), Error);
  EXPECT_THROW(Server(loop, {.limits = {0, 4096}}), Error);
  EXPECT_THROW(Server(loop, {.limits = {4096, 1 << 20}}), Error);
  EXPECT_THROW(server->register_service("test", service), Error);
  EXPECT_THROW((void)server->listen(listen_uri(), {.backlog = 0}), Error);
}

TEST_F(Transport, PeerFailuresAreLoggedAtTheChosenLevel) {
  std::vector<LogLevel> levels;
  set_log_handler([&](LogLevel level, std::string_view) { levels.push_back(level); });
  start({.peer_log_level = LogLevel::info});
  refusal_of({.service = "other"});
  set_log_handler(nullptr);
  ASSERT_FALSE(levels.empty());
  EXPECT_EQ(levels[0], LogLevel::info);
}

TEST_F(Transport, ThreadsShareTheSessionsEvenly) {
  struct Counter final : Service {
    int data_received(Session& session, Request /*request*/) override {
      return &session.loop() == first ? EDOM : ERANGE;
    }
    int write_requested(Session& /*session*/, Request /*request*/) override { return EIO; }
    Loop* first = nullptr;
  } counter;
  std::array<Worker, 2> workers{Worker("one"), Worker("two")};
  counter.first = &workers[0].loop();
  start({.workers = {&workers[0].loop(), &workers[1].loop()}});
  server->register_service("counter", counter);
  std::vector<int> statuses;
  for (int i = 0; i < 4; ++i) {
    TestClient& user = connect({.service = "counter"});
    user.write("");
    statuses.push_back(next_status(user));
  }
  EXPECT_EQ(statuses, (std::vector{EDOM, ERANGE, EDOM, ERANGE}));
  for (Worker& worker : workers) worker.stop();
  server.reset();
}

}  // namespace
}  // namespace farblk
