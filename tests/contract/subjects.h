// Every implementation of Disk, each in front of an image file or a backing of its own.
//
//   FARBLK_TEST_LISTEN   the daemon's listener for the remote disks (tcp://127.0.0.1:0)
//   FARBLK_BIN           the programs (../bin from this one)
//   FARBLK_TEST_CEPH     if set, CEPH_CONF names a scratch cluster, and RBD is the only subject
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "block/disk.h"
#include "core/loop/system_loop.h"

namespace farblk::contract {

// Where a disk's data ends up, as others see it.
class Backing {
 public:
  virtual ~Backing() = default;
  virtual std::string stored(std::uint64_t offset, std::uint64_t length) = 0;
  virtual std::uint64_t allocated_bytes() = 0;
  virtual void cut_short(std::uint64_t size) = 0;
};

class Subject {
 public:
  virtual ~Subject() = default;
  virtual Disk& disk() = 0;
  virtual Backing* own_backing() { return nullptr; }
};

struct Setting {
  SystemLoop& loop;
  std::string folder, image;
  bool read_only = false;
};

struct SubjectKind {
  std::string name;
  std::unique_ptr<Subject> (*make)(const Setting&);
  bool in_memory = false;  // Whether the image goes in tmpfs.
  bool zeroes_fast = true;
  bool sees_holes = true;
  bool frees_space = true;
};

std::vector<SubjectKind> subject_kinds();
std::unique_ptr<Subject> make_rbd(const Setting& setting);

}  // namespace farblk::contract
