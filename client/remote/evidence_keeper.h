#pragma once

#include "client/remote/evidence.h"
#include "client/remote/write_ledger.h"
#include "core/loop/lifeline.h"
#include "core/loop/offload.h"
#include "protocol/block_extensions.h"

namespace farblk {

// Where a volume's evidence outlasts its process.
class EvidenceHome {
 public:
  virtual ~EvidenceHome() = default;
  virtual void store(const Evidence& evidence, Done done) = 0;  // `done` may run inside the call.
  virtual void remove(Done done) = 0;
};

// The evidence that a volume acts on. A change is stored first, and adopted afterwards.
class EvidenceKeeper {
 public:
  EvidenceKeeper(Evidence stored, std::shared_ptr<EvidenceHome> home, const WriteLedger& ledger)
      : current_(std::move(stored)), home_(std::move(home)), ledger_(ledger) {}

  const Evidence& current() const { return current_; }
  Expectation expectation() const;
  // What it will be once the server's answer has been accepted. Its `clean` is for the caller.
  Evidence after_open(const OpenReply& granted, AccessMode mode) const;

  void store(const Evidence& fresh, const Done& done);  // `done` may run inside the call.
  void adopt(const Evidence& stored) { current_ = stored; }
  void adopt_size(std::uint64_t size) { current_.size = size; }
  void store_owed_flush_error(const std::string& export_name);  // If it has changed.

  // Both end all storing, since the place may soon be that of a new volume with the same name.
  void leave_for_successor() { home_.reset(); }
  void remove(Done done);

 private:
  Evidence current_;
  Evidence last_stored_ = current_;  // Or on its way there.
  std::shared_ptr<EvidenceHome> home_;
  const WriteLedger& ledger_;
  Lifeline lifeline_;
};

}  // namespace farblk
