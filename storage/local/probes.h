// Asks the kernel how a file or block device behaves.
#pragma once

#include "storage/local/blocking_file.h"
#include "storage/local/pinned_file.h"

namespace farblk {

bool is_in_tmpfs(const PinnedFile& target);
bool has_reads_that_do_not_wait(int file);  // Some filesystems, such as FUSE, have none.
// All but the size and whether it is read-only. Throws if direct I/O cannot work.
Geometry probe_geometry(const PinnedFile& target, int file, bool direct);
// Since Linux 6.14, XFS asks for larger blocks in direct I/O to a file that has had a reflink.
std::uint32_t probe_unshared_block_size(const PinnedFile& target, int file,
                                        const Geometry& geometry);
FileTraits probe_traits(const PinnedFile& target, const Geometry& geometry);

}  // namespace farblk
