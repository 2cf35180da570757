#include "block/mount_table.h"

#include <libmount.h>

#include <memory>

namespace farblk {

std::vector<Mount> mount_table() {
  const std::unique_ptr<libmnt_table, decltype(&mnt_unref_table)> table(
      mnt_new_table_from_file("/proc/self/mountinfo"), mnt_unref_table);
  const std::unique_ptr<libmnt_iter, decltype(&mnt_free_iter)> place(mnt_new_iter(MNT_ITER_FORWARD),
                                                                     mnt_free_iter);
  const auto text = [](const char* field) { return field != nullptr ? field : ""; };
  std::vector<Mount> mounts;
  for (libmnt_fs* one = nullptr; mnt_table_next_fs(table.get(), place.get(), &one) == 0;) {
    mounts.push_back({static_cast<std::uint64_t>(mnt_fs_get_id(one)), text(mnt_fs_get_source(one)),
                      text(mnt_fs_get_target(one)), text(mnt_fs_get_root(one))});
  }
  return mounts;
}

}  // namespace farblk
