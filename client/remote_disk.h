// An export of a block server as a Disk. It reopens the export whenever the server has forgotten
// the session, and resumes only if its evidence says that this is safe.
#pragma once

#include <functional>
#include <memory>

#include "client/block_client.h"
#include "client/evidence.h"
#include "core/completer.h"
#include "core/pool.h"
#include "protocol/block_access.h"

namespace farblk {

struct OpenReply;

struct RemoteDiskOptions {
  std::string export_name;
  AccessMode mode = AccessMode::read_write;
  Evidence evidence;
  // Stores the evidence durably, or throws. It is called before the I/O that depends on it, and
  // must be called once by the owner before the disk is made, so that `run` never repeats.
  std::function<void(const Evidence&)> store_evidence;
  // Called from the loop when state() or the size has changed. It must not destroy the disk.
  std::function<void()> changed;
};

// The BlockClient must outlive it.
class RemoteDisk final : public Disk, private BlockClient::Member {
 public:
  enum class State : std::uint8_t {
    opening,  // Waits for the server, at first or after an outage. I/O waits too.
    open,
    // Never opened, and the server said no: an unknown export, or another writer. Final.
    rejected,
    // Resuming is not safe, or the server no longer lets us in. I/O fails until resume().
    blocked,
    closed,
  };

  RemoteDisk(BlockClient& client, RemoteDiskOptions options);

  State state() const { return state_; }
  // Why it is rejected or blocked, with what to do about it.
  const std::optional<Error>& problem() const { return problem_; }
  const Evidence& evidence() const { return options_.evidence; }
  // Whether geometry() is known: once it was open, or from the evidence of an earlier run.
  bool has_geometry() const { return options_.evidence.opened; }

  // The operator's override: opens the export as it is now. `done` gets null, or why not.
  void resume(std::function<void(const Error*)> done);
  // For an idle disk: flushes, stores the evidence as clean and closes the export. With
  // `keep_claim`, the server holds the disk for a successor through the grace period.
  void close(bool keep_claim, std::function<void(int error)> done);
  // Fails all I/O that waits, and all later I/O. What is in flight ends with the session.
  void abort();

  Geometry geometry() const override { return geometry_; }
  void submit(Io& io) override;
  Arena* arena() override { return &client_.arena(); }

 private:
  // Filled in with the implementation.
  BlockClient& client_;
  RemoteDiskOptions options_;
  State state_ = State::opening;
  std::optional<Error> problem_;
  Geometry geometry_;
};

}  // namespace farblk
