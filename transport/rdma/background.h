// Threads for the calls to an adapter. On hardware most of them are commands to its firmware, which
// take milliseconds, and connecting a queue pair waits up to a second for a neighbour's address.
#pragma once

#include "core/loop/helpers.h"

namespace farblk::rdma {

// Each has threads of its own. Requests wait for a stop, so that must queue behind nothing else;
// and any client can make a verbs:// answer slow, by naming a neighbour that is not there.
enum class Chore : std::uint8_t { build, answer_offer, stop, free };

const std::shared_ptr<Helpers>& helpers_for(Chore chore);
// For work whose end nobody needs to hear of. It runs on this thread if no other can be started.
void in_background(Chore chore, const std::function<void()>& work);

}  // namespace farblk::rdma
