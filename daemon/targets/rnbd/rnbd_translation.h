// Between RNBD's terms and the daemon's.
#pragma once

#include "block/disk.h"
#include "daemon/exports/intent.h"
#include "protocol/block_extensions.h"

namespace farblk {

// Fills in `io` from a request whose slot holds `data`. Returns 0 or the status to answer with.
int translate_io(const rnbd::IoMessage& message, bool is_write, Bytes data, bool from_farblk,
                 Io& io);

// Keeps a disk's error from looking like the loss of a session or a device.
int status_of_disk_error(int error);

OpenReply open_reply_for(const Terms& terms);
OpenReply open_reply_for(const Denial& denial);
rnbd::OpenReply kernel_open_reply(const OpenReply& reply, const Limits& limits);

}  // namespace farblk
