// The states of a RemoteVolume, and the one function that rules on changes between them.
#pragma once

#include <cstdint>
#include <optional>

namespace farblk {

enum class RemoteState : std::uint8_t {
  // In these five, I/O waits. They are for all that may heal by itself.
  waiting,    // For a session, or to ask the server again.
  opening,    // For the server's answer.
  replaying,  // For the writes that the server has lost to be sent again and flushed.
  recording,  // For the evidence to be stored.
  inquiring,  // For the server to say why it has closed the device.
  open,
  // In the rest, I/O fails.
  blocked,             // There is evidence that going on could harm data.
  overriding,          // Like opening, after an operator has said to take the disk as it is.
  recording_override,  // Like recording.
  rejected,            // The first open was refused. Final.
  closed,
};

enum class RemoteEvent : std::uint8_t {
  may_ask,      // There is a session, and any pause is over.
  granted,      // The server has opened the export, and has all our writes.
  cache_lost,   // It has opened the export, and lacks writes that we have kept.
  recorded,     // The evidence is stored.
  put_off,      // A step has failed for a reason that may pass.
  turned_down,  // The first open has failed for good.
  danger,       // The disk is not as we left it, or has another writer.
  session_lost,
  device_closed,  // The server has answered I/O by saying so, or a queue has ended the round.
  withdrawn,      // The export is no longer offered to us.
  round_ended,    // A queue had trouble, though the server has nothing against us.
  overridden,
  retried,  // An operator has asked for another try at a replay that has failed.
  close,
};

// Empty if the event changes nothing in that state.
std::optional<RemoteState> next_state(RemoteState state, RemoteEvent event);

}  // namespace farblk
