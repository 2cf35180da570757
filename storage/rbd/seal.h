// Tells whether a program other than farblkd has had an image's lock, which every write, rollback
// and shrink needs.
//
// Whoever takes the lock also locks the image's object map, and changes the version of both
// objects. So when we let go of the lock, we note that version in the shared record.
#pragma once

#include "storage/rbd/shared_object.h"

namespace farblk::rbd {

// Each call may block, and throws what the library does.
class Seal {
 public:
  explicit Seal(Connection& connection)
      : connection_(connection), shared_(connection.client, connection.facts.id) {}

  bool is_broken() const;
  // These two are for the connection that has the lock.
  void note_lock_taken() const;
  void release_lock() const;

  // False if the latest term was that of a release that knows no seal.
  static bool is_kept_in(Values& record);

 private:
  std::string object_map() const { return "rbd_object_map." + connection_.facts.id; }
  std::string imprint() const;

  Connection& connection_;
  SharedObject shared_;
};

}  // namespace farblk::rbd
