#pragma once

#include "core/net/stream.h"
#include "nbd/wire.h"

namespace farblk::nbd {

// Writes the answer to a request that has ended. Returns whether its data has to follow.
bool write_reply(Stream& stream, const Features& features, Be64 cookie, const Io& io);

}  // namespace farblk::nbd
