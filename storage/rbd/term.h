// One term of this daemon as an image's gateway, with a Ceph client of its own.
#pragma once

#include "core/process/state_file.h"
#include "storage/rbd/shared_object.h"

namespace farblk::rbd {

// The calls are those of an Arbiter, but throw what the library does.
class Term {
 public:
  Term(std::shared_ptr<Connection> connection, std::string name);
  Term(const Term&) = delete;
  Term& operator=(const Term&) = delete;
  ~Term();  // Only once its writes have ended. It may block.

  const std::shared_ptr<Connection>& connection() const { return connection_; }

  bool begin(std::uint64_t version);
  bool fence_others();
  bool beat(std::uint64_t beats);
  bool save(const StateRecord& record);

 private:
  void refuse_foreign_owner(Values& record) const;
  bool write(const Values& values);

  const std::shared_ptr<Connection> connection_;
  const SharedObject shared_;
  const std::string name_;  // The image's, for messages.
  const std::string own_address_;
  std::optional<Locker> former_owner_;  // Of the lock, when the term began.
  Addresses predecessors_;              // They may have writes under way.
  std::uint64_t version_ = 0;
  bool has_begun_ = false, has_taken_lock_ = false;
};

}  // namespace farblk::rbd
