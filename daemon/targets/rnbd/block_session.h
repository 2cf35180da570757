// RNBD's state for one session: its open exports and its I/O.
#pragma once

#include <map>
#include <set>

#include "core/pool.h"
#include "daemon/exports/attachments.h"
#include "daemon/targets/rnbd/client_dialect.h"
#include "daemon/targets/rnbd/queue_groups.h"

namespace farblk {

// Belongs to the session's loop.
class BlockSession {
 public:
  BlockSession(Session session, EventLoop& control, Attachments& attachments, QueueGroups& groups);

  // Returns 0 if it has taken over the request, or else its status.
  int handle(Request request, bool is_write);

  std::vector<OpenedExport> opened() const;
  bool admits(const Peer& peer) const;
  void close_all();
  // Frees the devices that are closing and idle. Not from inside a disk's callback.
  void reap();

 private:
  struct Device {
    OpenedExport opened;
    Uuid owner{};
    std::uint64_t run = 0, round = 0;
    Uuid group{};             // Zero if no queue can join.
    bool has_joined = false;  // Another session has attached it.
    bool has_baseline = false;
    std::uint32_t id = 0;
    std::shared_ptr<GatedDisk> disk;
    bool closing = false;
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
  int open(Request request, const ClientDialect& dialect);
  void finish_open(Request request, const ClientDialect& dialect, const OpenRequest& wanted,
                   const std::shared_ptr<Attachment>& attachment, Denial denial);
  int join(Request request);
  const Device& add_device(Device device);
  void answer_open(Request request, const ClientDialect& dialect, const Device& device);
  int query_size(Request request, std::uint32_t id);
  int list(Request request, std::uint32_t first);

  void hear(std::uint32_t id, Attachment::News news);
  void announce_news();
  int close(Request request, std::uint32_t id, bool give_up_claim);
  void start_closing(std::uint32_t id);

  Device* find_open(std::uint32_t id);
  bool is_full() const;
  std::vector<Peer> peers() const;

  Session session_;
  EventLoop& loop_;
  EventLoop& control_;
  Attachments& attachments_;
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
  Lifeline lifeline_;
};

}  // namespace farblk
