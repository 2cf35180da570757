#include "client/remote/remote_state.h"

namespace farblk {

std::optional<RemoteState> next_state(RemoteState state, RemoteEvent event) {
  using enum RemoteState;
  using enum RemoteEvent;
  if (event == close && state != closed) return closed;
  const bool was_interrupted = event == put_off || event == session_lost;
  switch (state) {  // No default, so that the compiler reports a forgotten state.
    case waiting:
      if (event == may_ask) return opening;
      break;
    case opening:
      if (event == cache_lost) return replaying;
      if (event == turned_down) return rejected;
      [[fallthrough]];
    case replaying:
      if (event == granted) return recording;
      if (event == danger) return blocked;
      if (was_interrupted) return waiting;
      break;
    case recording:
      if (event == recorded) return open;
      if (event == turned_down) return rejected;
      if (was_interrupted) return waiting;
      break;
    case open:
      if (event == device_closed) return inquiring;
      [[fallthrough]];
    case inquiring:
      if (event == danger) return blocked;
      if (event == withdrawn || event == round_ended || event == session_lost) return waiting;
      // With no answer, the next request finds the device closed again, and we ask again.
      if (event == put_off && state == inquiring) return open;
      break;
    case blocked:
      if (event == overridden) return overriding;
      if (event == retried) return opening;
      break;
    // An override is for the disk as it is now, not for whatever comes back later. So it never
    // waits.
    case overriding:
      if (event == granted) return recording_override;
      if (event == danger || was_interrupted) return blocked;
      break;
    case recording_override:
      if (event == recorded) return open;
      if (was_interrupted) return blocked;
      break;
    case rejected:
    case closed:
      break;
  }
  return std::nullopt;
}

}  // namespace farblk
