// The block service's state for one session: its open exports and its I/O.
#pragma once

#include <map>
#include <set>

#include "core/pool.h"
#include "daemon/targets/rnbd/block_service.h"
#include "daemon/targets/rnbd/client_dialect.h"

namespace farblk {

class BlockSession : public std::enable_shared_from_this<BlockSession> {
 public:
  BlockSession(Session session, EventLoop& control, ExportCatalog& catalog,
               Standstills& standstills, QueueGroups& groups);

  // Returns 0 if it has taken over the request, or else its status.
  int handle(Request request, bool is_write);

  std::vector<OpenedExport> opened() const;
  bool admits(const Peer& peer) const;
  bool is_cut_off() const;  // It has disks, and this daemon can reach none of them.
  void close_all();
  void force_close(const Export& offer);
  void recheck_access();
  // Frees the devices that are closing and idle. Not from inside a disk's callback.
  void reap();

 private:
  struct Device {
    OpenedExport opened;
    Uuid owner{};
    std::uint64_t run = 0, round = 0;
    OpenReply reply;
    std::uint64_t ticket = 0;
    std::unique_ptr<GatedDisk> disk;
    std::shared_ptr<QueueGroup> led_group, joined_group;  // At most one.
    bool closing = false;
    bool claim_given_up = false;
    std::vector<Request> close_requests;
  };

  struct Transfer : Io {
    BlockSession* session = nullptr;
    Device* device = nullptr;
    Request request;
    std::optional<IoKind> kind_after_flush;
    std::vector<Extent> extent_room;
    MappedBytes in_file;
  };

  int start_io(Request request, bool is_write);
  void finish_io(Transfer& transfer);
  static bool is_abandoned(const Io& io);
  void cancel_abandoned();
  std::unique_ptr<GatedDisk> open_view(const OpenedExport& opened);
  int open(Request request, const ClientDialect& dialect);
  void finish_open(Request request, const ClientDialect& dialect, std::uint32_t id,
                   const OpenAttempt& attempt, OpenOutcome outcome);
  void answer_open(Request request, const ClientDialect& dialect, const Device& device);
  int join(Request request);
  std::function<void()> closer_for(
      std::uint32_t id, void (BlockSession::*how)(std::uint32_t) = &BlockSession::start_closing);
  void withdraw(std::uint32_t id);
  int close(Request request, std::uint32_t id, bool give_up_claim);
  void start_closing(std::uint32_t id);
  void let_go(Device& device);
  int list(Request request, std::uint32_t first);
  Device* find_open(std::uint32_t id);
  std::vector<Peer> peers() const;

  Session session_;
  EventLoop& loop_;
  EventLoop& control_;
  ExportCatalog& catalog_;
  Standstills& standstills_;
  QueueGroups& groups_;
  Pool<Transfer> transfers_;
  std::map<std::uint32_t, Device> devices_;
  // Ids are not reused, so that a request that is sent again cannot reach another disk.
  std::uint32_t next_device_ = 0;
  std::uint32_t opens_in_progress_ = 0;
  // Devices that were closed because their export is no longer offered to this client. Unlike one
  // that an operator closed, such a device may be opened again when the export is back.
  std::set<std::uint32_t> withdrawn_;
  std::string last_refusal_;
};

}  // namespace farblk
