// What a disk must offer so that several daemons, its gateways, can serve it in turns: a record
// that they share, and a fence. A gateway writes only during a term of its own.
#pragma once

#include <cerrno>

#include "block/disk.h"
#include "core/process/state_file.h"

namespace farblk {

// One call at a time. Each may block and throws, but for completions().
class Arbiter {
 public:
  struct Standing {
    std::optional<StateRecord> record;
    std::string gateway;  // The host whose term is the latest.
    // The first changes with the record and with each term, the second with each beat.
    std::uint64_t version = 0, beats = 0;
  };

  virtual Standing look() = 0;
  // Unless the version has changed, this ends any other gateway's right to the record.
  virtual bool begin_term(std::uint64_t version) = 0;
  // When it returns, no write of an earlier term can land any more, and ours may begin. Returns
  // whether anyone but a gateway may have written since the record was last saved.
  virtual bool fence_others() = 0;
  // These two return false, and change nothing, if the term has been taken from us.
  virtual bool beat() = 0;
  virtual bool save(const StateRecord& record) = 0;
  virtual void end_term() = 0;  // Only once its writes have ended. It does not throw.

  // Any thread. Counts the disk's answers, by which a busy cluster differs from a lost one.
  virtual std::uint64_t completions() const = 0;

 protected:
  ~Arbiter() = default;
};

}  // namespace farblk
