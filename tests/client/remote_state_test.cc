// Every state of a mapping against every event.
#include "client/remote/remote_state.h"

#include <gtest/gtest.h>

#include <map>

namespace farblk {
namespace {

using State = RemoteState;
using Event = RemoteEvent;

// Any pair that is not listed changes nothing, but for `close`.
const std::map<std::pair<State, Event>, State>& transitions() {
  using enum RemoteState;
  using enum RemoteEvent;
  static const std::map<std::pair<State, Event>, State> table{
      {{waiting, may_ask}, opening},
      {{opening, granted}, recording},
      {{opening, put_off}, waiting},
      {{opening, session_lost}, waiting},
      {{opening, turned_down}, rejected},
      {{opening, danger}, blocked},
      {{opening, cache_lost}, replaying},
      {{replaying, granted}, recording},
      {{replaying, put_off}, waiting},
      {{replaying, session_lost}, waiting},
      {{replaying, danger}, blocked},
      {{recording, recorded}, open},
      {{recording, put_off}, waiting},
      {{recording, session_lost}, waiting},
      {{recording, turned_down}, rejected},
      {{open, session_lost}, waiting},
      {{open, withdrawn}, waiting},
      {{open, device_closed}, inquiring},
      {{open, danger}, blocked},
      {{open, round_ended}, waiting},
      {{inquiring, round_ended}, waiting},
      {{inquiring, withdrawn}, waiting},
      {{inquiring, session_lost}, waiting},
      {{inquiring, put_off}, open},
      {{inquiring, danger}, blocked},
      {{blocked, overridden}, overriding},
      {{blocked, retried}, opening},
      {{overriding, granted}, recording_override},
      {{overriding, put_off}, blocked},
      {{overriding, session_lost}, blocked},
      {{overriding, danger}, blocked},
      {{recording_override, recorded}, open},
      {{recording_override, put_off}, blocked},
      {{recording_override, session_lost}, blocked},
  };
  return table;
}

void for_each_pair(const std::function<void(State, Event)>& check) {
  for (int state = 0; state <= static_cast<int>(State::closed); ++state) {
    for (int event = 0; event <= static_cast<int>(Event::close); ++event) {
      SCOPED_TRACE(testing::Message() << "state " << state << ", event " << event);
      check(static_cast<State>(state), static_cast<Event>(event));
    }
  }
}

TEST(MappingStates, FollowTheTable) {
  for_each_pair([](State state, Event event) {
    std::optional<State> expected;
    if (event == Event::close && state != State::closed) expected = State::closed;
    if (transitions().contains({state, event})) expected = transitions().at({state, event});
    EXPECT_EQ(next_state(state, event), expected);
  });
}

TEST(MappingStates, OnlyDangerBlocksAndOnlyAnOperatorUnblocks) {
  const auto is_blocked = [](State state) {
    return state == State::blocked || state == State::overriding ||
           state == State::recording_override;
  };
  for_each_pair([&](State state, Event event) {
    const State next = next_state(state, event).value_or(state);
    EXPECT_TRUE(is_blocked(state) || !is_blocked(next) || event == Event::danger);
    EXPECT_TRUE(!is_blocked(state) || is_blocked(next) || next == State::closed ||
                event == Event::retried ||
                (state == State::recording_override && event == Event::recorded));
  });
}

}  // namespace
}  // namespace farblk
