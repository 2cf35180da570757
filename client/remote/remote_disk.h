// An export of a block server as a Disk. It reopens the export whenever the server has forgotten
// the session, and resumes only if its evidence says that this is safe.
#pragma once

#include <functional>
#include <memory>

#include "client/remote/block_client.h"
#include "client/remote/evidence.h"
#include "client/remote/remote_io.h"

namespace farblk {

struct RemoteDiskOptions {
  std::string export_name;
  AccessMode mode = AccessMode::read_write;
  std::uint32_t smallest_request = 1;  // That its users make, whatever the disk would allow.
  Evidence evidence;
  // Stores the evidence durably, or throws. It is called before the I/O that depends on it, and
  // must be called once by the owner before the disk is made, so that `run` never repeats.
  std::function<void(const Evidence&)> store_evidence;
  // Called from the loop when state() or the size has changed. It must not destroy the disk.
  std::function<void()> changed;
};

// The BlockClient must outlive it. If it is not idle, destroy the two together.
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
  bool has_unflushed_writes() const { return io_.has_unflushed_writes(); }

  // The operator's override: opens the export as it is now. `done` gets null, or why not.
  void resume(std::function<void(const Error*)> done);
  // For an idle disk: flushes, stores the evidence as clean and closes the export. With
  // `keep_claim`, the server holds the disk for a successor through the grace period.
  void close(bool keep_claim, std::function<void(int error)> done);
  // Fails all I/O that waits, and all later I/O. What is in flight ends with the session.
  void abort();

  Geometry geometry() const override { return geometry_; }
  void submit(Io& io) override { io_.submit(io); }
  Arena* arena() override { return &client_.arena(); }

 private:
  static constexpr std::string_view kResumeFix =
      "its I/O fails until you have checked the disk and run 'farblk resume'";

  struct Closing : Io {
    RemoteDisk* disk = nullptr;
    bool keep_claim = false;
    std::function<void(int)> closed;
  };

  std::string action() const;
  bool must_match_evidence() const { return evidence().opened && !overriding_; }
  void call(ConstBytes message, std::size_t reply_size, BlockClient::Reply done);
  void set_state(State state);
  void open();
  void send_open(ConstBytes message, std::size_t reply_size, bool to_kernel);
  bool try_again_later();
  void on_open_answer(int error, ConstBytes bytes, bool from_kernel);
  OpenReply read_kernel_reply(ConstBytes bytes, RemoteDevice& device);
  void adopt(const OpenReply& reply, const RemoteDevice& device);
  std::optional<Error> store(const Evidence& fresh);
  void block(const Error& problem);
  void finish_resume(const std::optional<Error>& error);
  void query_size();
  void resize(const Evidence& fresh);
  void finish_closing(int flush_error);

  void on_connected() override { open(); }
  void on_session_lost() override;
  void on_outage_expired() override { io_.fail_waiting(); }
  void on_slot_available() override { io_.pump(); }
  void on_stale() override;

  BlockClient& client_;
  RemoteDiskOptions options_;
  State state_ = State::opening;
  std::optional<Error> problem_;
  Geometry geometry_;
  RemoteDevice device_;
  bool was_open_ = false, open_in_flight_ = false;
  bool overriding_ = false;  // The operator has said to take the disk as it is.
  bool size_is_stale_ = false, size_query_in_flight_ = false;
  std::function<void(const Error*)> resumed_;
  Closing closing_;
  RemoteIo io_;
  Task changed_;
  std::optional<TimePoint> put_off_since_;  // The server has been answering "try again".
  Timer open_again_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();  // For answers that outlive us.
};

}  // namespace farblk
