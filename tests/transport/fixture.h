// A server and its clients on one loop, over the link that FARBLK_TEST_LISTEN names.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "core/loop/system_loop.h"
#include "farblk/farblk.h"

namespace farblk {

// Writes down its events, and keeps requests for the test to answer.
class Recorder : public Service {
 public:
  std::optional<Refusal> connected(Session& session) override {
    if (refusal) return refusal;
    events.emplace_back("connected");
    sessions.push_back(session);
    session.set_reply_private_data(bytes_of("welcome"));
    session.set_state(std::make_shared<int>(42));
    return std::nullopt;
  }
  void disconnecting(Session& /*session*/) override { events.emplace_back("disconnecting"); }
  void disconnected(Session& session) override {
    events.push_back("disconnected with state " + std::to_string(*session.state<int>()));
  }
  int data_received(Session& /*session*/, Request request) override { return take(request); }
  int write_requested(Session& /*session*/, Request request) override { return take(request); }
  void message_received(Session& /*session*/, ConstBytes message) override {
    messages.emplace_back(text_of(message));
  }

  std::optional<Refusal> refusal;
  std::function<int(Request)> handler;
  std::vector<std::string> events, messages;
  std::vector<Session> sessions;
  std::deque<Request> requests;

 private:
  int take(Request request) {
    if (handler) return handler(request);
    requests.push_back(request);
    return 0;
  }
};

struct TestClient {
  TestClient(Loop& loop, ClientOptions options)
      : client(loop, std::move(options),
               {.connected = [this] { ++sessions; },
                .session_lost = [this] { ++losses; },
                .slot_available = [this] { ++slot_notices; },
                .message = [this](ConstBytes message) { messages.emplace_back(text_of(message)); },
                .path = [this](const PathEvent& event) { events.push_back(event); }}),
        buffer(client.allocate(1 << 20)) {}

  Slot slot() { return client.take_slot().value_or(Slot()); }
  Completion record() {
    return [this](int status) { statuses.push_back(status); };
  }
  int write(std::string_view header, std::size_t size = 0) {
    return client.write(slot(), bytes_of(header), buffer.bytes().first(size), record());
  }
  const PathEvent* find(PathEvent::Kind kind) const {
    const auto found = std::ranges::find(events, kind, &PathEvent::kind);
    return found == events.end() ? nullptr : &*found;
  }

  int sessions = 0, losses = 0, slot_notices = 0;
  std::vector<int> statuses;
  std::vector<std::string> messages;
  std::vector<PathEvent> events;
  Client client;
  Buffer buffer;
};

class Transport : public testing::Test {
 protected:
  static constexpr Limits kLimits{.queue_depth = 4, .max_io_size = 64 << 10};

  static std::string listen_uri() {
    const char* uri = secure_getenv("FARBLK_TEST_LISTEN");
    return uri != nullptr ? uri : "tcp://127.0.0.1:0";
  }

  void SetUp() override { start({}); }

  void start(ServerOptions options, ListenOptions listen_options = {}) {
    listener.reset();
    options.limits = kLimits;
    server.emplace(loop, std::move(options));
    server->register_service("test", service);
    listener.emplace(server->listen(listen_uri(), std::move(listen_options)));
    uri = listener->uri();
  }

  void await(const std::function<bool()>& condition) {
    if (!loop.run_until(condition, std::chrono::seconds(60))) throw std::runtime_error("timed out");
  }

  TestClient& dial(ClientOptions options = {}) {
    if (options.service.empty()) options.service = "test";
    if (options.paths.empty()) options.paths = {uri};
    options.path_timeout = options.connect_timeout = std::chrono::seconds(30);
    return clients.emplace_back(loop, std::move(options));
  }

  TestClient& connect(ClientOptions options = {}) {
    TestClient& user = dial(std::move(options));
    await([&] {
      return user.sessions == 1 && std::ranges::all_of(user.client.paths(), &PathInfo::connected);
    });
    return user;
  }

  Refusal refusal_of(ClientOptions options = {}) {
    TestClient& user = dial(std::move(options));
    await([&] { return user.find(PathEvent::Kind::refused) != nullptr; });
    user.client.close();
    return user.find(PathEvent::Kind::refused)->refusal.value_or(Refusal());
  }

  Request next_request() {
    await([&] { return !service.requests.empty(); });
    const Request request = service.requests.front();
    service.requests.pop_front();
    return request;
  }

  int next_status(TestClient& user) {
    await([&] { return !user.statuses.empty(); });
    const int status = user.statuses.front();
    user.statuses.erase(user.statuses.begin());
    return status;
  }

  SystemLoop loop;
  Recorder service;
  std::optional<Server> server;
  std::optional<Listener> listener;
  std::string uri;
  std::deque<TestClient> clients;
};

}  // namespace farblk
