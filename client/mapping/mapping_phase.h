// The phases of a mapping's life, and the one function that rules on changes between them.
#pragma once

#include <cstdint>
#include <optional>

namespace farblk {

enum class MappingPhase : std::uint8_t {
  opening,    // The export.
  attaching,  // The front-end.
  serving,
  draining,  // The front-end waits for its last requests.
  closing,   // The volume flushes, and takes leave of the server.
  ending,    // The evidence is being removed.
  ended,
};

enum class PhaseEvent : std::uint8_t { opened, attached, stop, drained, finish, finished };

// Empty if the event changes nothing in that phase.
constexpr std::optional<MappingPhase> next_phase(MappingPhase phase, PhaseEvent event) {
  using enum MappingPhase;
  using enum PhaseEvent;
  if (event == stop && phase < draining) return draining;
  switch (phase) {  // No default, so that the compiler reports a forgotten phase.
    case opening:
      if (event == opened) return attaching;
      break;
    case attaching:
      if (event == attached) return serving;
      break;
    case draining:
      if (event == drained) return closing;
      [[fallthrough]];  // A mapping whose server does not answer finishes without being drained.
    case closing:
      if (event == finish) return ending;
      break;
    case ending:
      if (event == finished) return ended;
      break;
    case serving:
    case ended:
      break;
  }
  return std::nullopt;
}

}  // namespace farblk
