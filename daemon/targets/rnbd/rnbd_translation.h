// Between RNBD's terms and a Disk's.
#pragma once

#include "block/disk.h"
#include "protocol/block_extensions.h"

namespace farblk {

// Fills in `io` from a request whose slot holds `data`. Returns 0 or the status to answer with.
int translate_io(const rnbd::IoMessage& message, bool is_write, Bytes data, bool from_farblk,
                 Io& io);

// Keeps a disk's error from looking like the loss of a session or a device.
int status_of_disk_error(int error);

rnbd::OpenReply kernel_open_reply(const OpenReply& reply, const Limits& limits);

}  // namespace farblk
