// Every implementation of Disk, each in front of an image file.
//
//   FARBLK_TEST_LISTEN   the daemon's listener for the remote disks (tcp://127.0.0.1:0)
//   FARBLK_BIN           the programs (../bin from this one)
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "block/disk.h"
#include "core/loop/uring_loop.h"

namespace farblk::contract {

class Subject {
 public:
  virtual ~Subject() = default;
  virtual Disk& disk() = 0;
};

struct Setting {
  UringLoop& loop;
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

}  // namespace farblk::contract
