// Keeps other writers away from a disk: other programs, and the last writes of a killed daemon.
#pragma once

#include "core/loop/event_loop.h"
#include "storage/local/pinned_file.h"

namespace farblk {

// These throw an Error that names the obstacle. `flags` are added to those of open(2).
Fd open_for_reading(const PinnedFile& target, int flags);
// The descriptor holds the locks, which writes in flight keep alive even if this process is killed.
// Waits up to `patience` for such a lock, but not for a daemon that is alive.
Fd open_for_writing(const PinnedFile& target, int flags, Duration patience);
// Finds the same obstacles but keeps no lock. A running daemon is none: it may be the one whose
// settings are being checked.
Fd try_writing(const PinnedFile& target, int flags);
// Lets a second daemon see that this one is alive. Closing any descriptor of the file undoes it.
void show_presence(int file);

}  // namespace farblk
