// When a session lets go of a request whose path has failed, on links that the test plays.
#include <gtest/gtest.h>

#include <deque>

#include "core/loop/system_loop.h"
#include "farblk/client.h"
#include "transport/link.h"

namespace farblk {
namespace {

struct Attempt {
  std::string host;
  ClientLinkEvents* events = nullptr;
  int requests = 0;
  std::function<void()> finish_stop;
  bool is_stop_awaited = false;
};

class PlayedLink final : public ClientLink {
 public:
  explicit PlayedLink(Attempt& attempt) : attempt_(attempt) {}

  const LinkInfo& info() const override { return info_; }
  void send_heartbeat() override {}
  bool send_control(ConstBytes /*message*/) override { return true; }
  void close() override {}
  void submit(const LinkRequest& /*request*/) override { ++attempt_.requests; }
  bool has_own_deadlines() const override { return true; }
  std::unique_ptr<PendingStop> pending_stop(const std::function<void()>& stopped) override {
    attempt_.finish_stop = stopped;
    return std::make_unique<Stop>(attempt_);
  }

 private:
  struct Stop final : PendingStop {
    explicit Stop(Attempt& stopping) : attempt(stopping) {}
    ~Stop() override { attempt.is_stop_awaited = true; }
    Attempt& attempt;
  };

  Attempt& attempt_;
  LinkInfo info_;
};

// A session with a kernel server. Its first path has failed under a request, and is being retried.
class StrandedRequest : public testing::Test, public Network {
 protected:
  void SetUp() override {
    ASSERT_TRUE(becomes([&] { return attempts_.size() == 2; }));
    for (const Attempt* attempt : {&failed(), &healthy()}) {
      attempt->events->on_connected({.version = 0, .limits = {4, 4096}});
    }
    ASSERT_TRUE(becomes([&] { return (slot_ = client_.take_slot()).has_value(); }));
    ASSERT_EQ(client_.read(slot_.value(), {}, {}, [this](int status) { status_ = status; }), 0);
    ASSERT_EQ(failed().requests, 1);
    failed().events->on_failed(Error(ETIMEDOUT, "cut"));
    ASSERT_TRUE(becomes([&] { return attempts_.back().host == "first"; }));
    retry_ = attempts_.back().events;
  }

  bool becomes(const std::function<bool()>& condition) {
    return loop_.run_until(condition, std::chrono::seconds(30));
  }
  void finish_turn() {
    bool has_run = false;
    loop_.after({}, [&] { has_run = true; });
    ASSERT_TRUE(becomes([&] { return has_run; }));
  }
  Attempt& failed() { return attempts_[0]; }
  Attempt& healthy() { return attempts_[1]; }

  SystemLoop loop_;
  std::deque<Attempt> attempts_;
  ClientLinkEvents* retry_ = nullptr;
  std::optional<Slot> slot_;
  std::optional<int> status_;
  Client client_{loop_,
                 {.service = std::string(kBlockService),
                  .paths = {"rdma://first", "rdma://second?standby"},
                  .path_timeout = std::chrono::hours(1),
                  .peer_log_level = LogLevel::debug,
                  .network = this}};

 private:
  std::unique_ptr<ClientLink> dial(EventLoop& /*loop*/, const Uri& uri,
                                   const DialParameters& /*parameters*/,
                                   ClientLinkEvents& events) override {
    return std::make_unique<PlayedLink>(attempts_.emplace_back(Attempt{uri.host, &events}));
  }
  std::unique_ptr<LinkListener> listen(EventLoop& /*loop*/, const Uri& /*uri*/,
                                       const ListenParameters& /*parameters*/) override {
    throw Error(EOPNOTSUPP, "cannot listen");
  }
};

TEST_F(StrandedRequest, IsSentAgainOnceTheKernelAcceptsThePathEvenIfThatNeverComesUp) {
  failed().finish_stop();
  EXPECT_EQ(healthy().requests, 0);
  retry_->on_accepted_by_kernel();
  EXPECT_EQ(healthy().requests, 1);
}

TEST_F(StrandedRequest, IsNotSentAgainBeforeItsPathHasStopped) {
  retry_->on_accepted_by_kernel();
  EXPECT_EQ(healthy().requests, 0);
  failed().finish_stop();
  EXPECT_EQ(healthy().requests, 1);
}

TEST_F(StrandedRequest, DoesNotTimeOutBeforeItsPathHasStopped) {
  client_.expire(slot_.value());
  finish_turn();
  EXPECT_FALSE(status_);
  failed().finish_stop();
  finish_turn();
  EXPECT_EQ(status_, ETIMEDOUT);
}

TEST_F(StrandedRequest, MakesACloseWaitForItsPathToStop) {
  EXPECT_FALSE(failed().is_stop_awaited);
  client_.close();
  EXPECT_TRUE(failed().is_stop_awaited);
}

}  // namespace
}  // namespace farblk
