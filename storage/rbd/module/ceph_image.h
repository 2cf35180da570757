#pragma once

#include <rbd/librbd.h>

#include <system_error>

#include "storage/rbd/library.h"

namespace farblk::rbd {

// Ceph's calls return a negative errno value when they fail.
inline int checked(int result) {
  if (result < 0) throw std::system_error(-result, std::generic_category());
  return result;
}

std::unique_ptr<Image> open_image(rados_ioctx_t pool, const std::string& name,
                                  const std::string& snapshot, bool writable);

}  // namespace farblk::rbd
