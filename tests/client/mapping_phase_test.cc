// A mapping's life only goes forwards, and every way through it ends.
#include "client/mapping/mapping_phase.h"

#include <gtest/gtest.h>

#include <array>

namespace farblk {
namespace {

constexpr std::array kPhaseEvents{PhaseEvent::opened,  PhaseEvent::attached, PhaseEvent::stop,
                                  PhaseEvent::drained, PhaseEvent::finish,   PhaseEvent::finished};

TEST(MappingPhases, OnlyGoForwardsAndEndFromAnywhere) {
  for (int number = 0; number <= static_cast<int>(MappingPhase::ended); ++number) {
    const auto start = static_cast<MappingPhase>(number);
    for (const PhaseEvent event : kPhaseEvents) {
      const auto next = next_phase(start, event);
      EXPECT_TRUE(!next || *next > start) << number;
    }
    MappingPhase phase = start;
    for (const PhaseEvent event : {PhaseEvent::stop, PhaseEvent::finish, PhaseEvent::finished})
      phase = next_phase(phase, event).value_or(phase);
    EXPECT_EQ(phase, MappingPhase::ended) << number;
  }
}

TEST(MappingPhases, NothingStartsOnceItIsStopping) {
  EXPECT_FALSE(next_phase(MappingPhase::draining, PhaseEvent::attached));
  EXPECT_FALSE(next_phase(MappingPhase::closing, PhaseEvent::opened));
  EXPECT_FALSE(next_phase(MappingPhase::serving, PhaseEvent::finish));
}

}  // namespace
}  // namespace farblk
