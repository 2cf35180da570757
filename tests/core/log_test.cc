#include "core/log.h"

#include <gtest/gtest.h>

#include "core/log_audience.h"
#include "core/log_folding.h"
#include "core/loop/offload.h"
#include "core/loop/system_loop.h"

namespace farblk {
namespace {

using LogLines = std::vector<std::string>;

class Folded : public testing::Test {
 protected:
  void say(const std::string& text, Duration pause = std::chrono::milliseconds(500)) {
    if (folding_.admit(LogLevel::warning, text, now_)) lines_.push_back(text);
    pass(pause);
  }
  void pass(Duration time) {
    now_ += time;
    for (auto& summary : folding_.take_due(now_)) lines_.push_back(summary.text);
  }
  std::size_t occurrences_told() const {
    constexpr std::string_view kMark = "repeated ";
    std::size_t count = 0;
    for (const std::string& line : lines_) {
      const std::size_t mark = line.find(kMark);
      count += mark == std::string::npos ? 1 : std::stoul(line.substr(mark + kMark.size()));
    }
    return count;
  }

  log::Folding folding_;
  log::Folding::Time now_ = log::Folding::Time() + std::chrono::seconds(1);
  LogLines lines_;
};

TEST_F(Folded, ADayOfOneComplaintTakesFewLinesAndAllAreCounted) {
  constexpr int kTimes = 17'280;
  for (int i = 0; i < kTimes; ++i) {
    say(fmt::format("dropped {}:{}: after {}.5 s", i % 2 == 0 ? "192.0.2.1" : "[::1]", 30000 + i,
                    i),
        std::chrono::seconds(5));
  }
  pass(std::chrono::minutes(10));
  EXPECT_LT(lines_.size(), 2 * 60);
  EXPECT_EQ(occurrences_told(), kTimes);
}

TEST_F(Folded, OtherSubjectsAreNotHidden) {
  const LogLines others{"export 101 is full: 5 writes wait", "export vm2 is full: 5 writes wait",
                        "refused 192.0.2.2:40000: no", "path tcp://192.0.2.1:2 is down"};
  for (int i = 0; i < 20; ++i) {
    for (const char* text :
         {"export 100 is full: 5 writes wait", "export vm1 is full: 5 writes wait",
          "refused 192.0.2.1:40000: no", "path tcp://192.0.2.1:1 is down"}) {
      say(text, {});
    }
  }
  lines_.clear();
  for (const std::string& text : others) say(text, {});
  EXPECT_EQ(lines_, others);
}

TEST_F(Folded, AClientWithANewNameEachTimeIsFoldedToo) {
  constexpr int kTimes = 3 * log::Folding::kMostKinds;
  for (int i = 0; i < kTimes; ++i)
    say(fmt::format("session host-{}: refused", i), std::chrono::milliseconds(10));
  pass(std::chrono::minutes(10));
  EXPECT_LT(lines_.size(), 110);
  EXPECT_EQ(occurrences_told(), kTimes);
}

TEST_F(Folded, AComplaintThatReturnsAfterAQuietTimeIsNews) {
  for (int i = 0; i < 5; ++i) say("lost");
  pass(std::chrono::seconds(9));
  EXPECT_EQ(lines_.back(), "lost (repeated 2 times in the last 10 s)");
  pass(std::chrono::minutes(10));
  say("lost");
  EXPECT_EQ(lines_.back(), "lost");
}

class Audiences : public testing::Test {
 protected:
  Audiences() {
    set_log_handler([](LogLevel, std::string_view) {});
  }
  ~Audiences() override {
    set_log_handler(nullptr);
    set_log_level(LogLevel::info);
  }
};

TEST_F(Audiences, EachHearsItsOwnWorkOnOtherThreadsAndLaterTurns) {
  SystemLoop loop;
  Offloader offloader(loop, 1);
  int finished = 0;
  const auto command = [&](log::Audience audience, char name) {
    const log::AudienceScope scope(audience);
    const auto finish = [&finished, name] {
      log::error("{} later", name);
      ++finished;
    };
    offloader.offload([name] { log::warning("{} aside", name); },
                      [&loop, finish](const Error*) {
                        log::info("no complaint");
                        loop.post([&loop, finish] { loop.after({}, finish); });
                      });
  };
  const log::Transcript first;
  const log::Transcript second;
  command(first.audience(), 'a');
  command(log::Audience::nobody, 'b');
  command(second.audience(), 'c');
  command(log::Transcript().audience(), 'd');  // It has hung up.
  ASSERT_TRUE(loop.run_until([&] { return finished == 4; }, std::chrono::seconds(60)));
  EXPECT_EQ(first.lines(), (LogLines{"a aside", "a later"}));
  EXPECT_EQ(second.lines(), (LogLines{"c aside", "c later"}));
}

TEST_F(Audiences, ATranscriptIgnoresTheLevelAndHasABound) {
  set_log_level(LogLevel::error);
  const log::Transcript transcript;
  const log::AudienceScope scope(transcript.audience());
  for (int i = 0; i < 1000; ++i) log::warning("number {}", i);
  EXPECT_EQ(transcript.lines().size(), 201);
  EXPECT_EQ(transcript.lines().back(), "and 800 more warnings");
}

}  // namespace
}  // namespace farblk
