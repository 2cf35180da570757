// The storage that a volume is moving to, from its making until the volume has it or it is let go.
#pragma once

#include "daemon/volume/stored_volume.h"
#include "storage/storages.h"

namespace farblk {

// For a helper thread: each call may block, and throws. So may the destructor, apart from throwing.
class MoveTarget {
 public:
  struct Request {
    std::string target;
    bool overwrites = false, preallocates = false;
    StorageOptions options;
    // Of the volume, as it is before the move.
    std::string volume_id, storage_id, place;
    Geometry geometry;
    std::uint64_t moves = 0;
    bool has_lasting_id = true;
  };

  MoveTarget(Storages& storages, std::shared_ptr<StateFiles> files, Request request)
      : storages_(storages), files_(std::move(files)), request_(std::move(request)) {}

  void find();
  // Makes it if it is missing. From then on nobody serves it, since it is only a copy.
  void reserve();
  void confirm();  // That it is still ours, and that the state directory can take the switch.
  // With `discards`, one that reserve() has made is deleted.
  void release(bool discards);

  // These do not block.
  const std::shared_ptr<Source>& source() const { return source_; }  // Null if it is missing.
  const std::shared_ptr<ManagedStorage>& storage() const { return storage_; }
  bool is_new() const { return made_ != nullptr; }

 private:
  void open_or_make();
  void refuse_if_taken();
  void fit_size();
  void take_term(Arbiter& arbiter);
  StorageLink link() const { return {request_.volume_id, request_.moves + 1}; }

  Storages& storages_;
  std::shared_ptr<StateFiles> files_;
  const Request request_;
  std::shared_ptr<Source> source_;
  std::shared_ptr<NewDisk> made_;
  std::shared_ptr<ManagedStorage> storage_;
};

}  // namespace farblk
