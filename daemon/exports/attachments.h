// The one way in: every client of every protocol gets its disk here.
#pragma once

#include "daemon/exports/attachment.h"
#include "daemon/exports/export_search.h"
#include "daemon/volume/standstill.h"

namespace farblk {

struct ExportSummary {
  std::string name;
  std::uint64_t size = 0;
  bool read_only = false, shared = false, is_snapshot = false;
  DiskKey key;
};

// Control thread only.
class Attachments {
 public:
  // Gets the attachment, or null and why not.
  using Attached = std::function<void(const std::shared_ptr<Attachment>&, const Denial&)>;

  Attachments(EventLoop& control, const ExportTable& table, const NameLocks& locks,
              ExportSearch& search, Standstills& standstills);

  // For the targets.
  // Finds the export, checks the client's right and its expectations, and claims the disk if it is
  // to be written. `done` may run inside the call.
  void attach(const std::string& name, Intent intent, Attached done);
  std::vector<ExportSummary> list(std::span<const Peer> peers) const;
  std::string default_name(std::span<const Peer> peers) const {
    return only_name_for(table_, peers);
  }

  // For the rest of the daemon.
  // After a change of the table, withdraws what it no longer allows. When `done` runs, from the
  // loop, no such client can start another request.
  void review(const std::function<void()>& done);
  void report_sizes();
  void report_throttling();
  void report_disks_out_of_reach();
  // Makes the mappings of the volume attach anew. `done` runs as that of review() does.
  void renew_terms(const Volume& volume, const std::function<void()>& done);
  void serve_waiters_soon() { serve_waiters_.start({}); }
  // Empty if nobody uses it, or is about to: under its own name, or under any and on any gateway.
  enum class Names : std::uint8_t { own, all };
  std::string describe_users(const Export& exported, Names names = Names::own);
  void stop();  // From now on, all who ask are told to try again.

 private:
  struct Request {
    std::string name;
    Intent intent;
    Attached done;
    TimePoint until;

    void deny(Denial::Kind kind, std::string reason) const {
      done(nullptr, {kind, std::move(reason)});
    }
  };

  void serve(Request request);
  void put_off(Request request, bool must_wait, const Denial& denial);
  void admit(const ExportEntry* entry, Request request);
  void grant(const std::shared_ptr<const Export>& exported, Terms terms, const Request& request);
  ClaimRequest claim_for(const Export& exported, const Intent& intent, const Terms& terms);
  std::shared_ptr<ClaimHolder> holder_for(const Export& exported, const Intent& intent);
  std::vector<std::shared_ptr<Attachment>> all();

  EventLoop& control_;
  const ExportTable& table_;
  const NameLocks& locks_;
  ExportSearch& search_;
  Standstills& standstills_;
  bool has_stopped_ = false;
  std::vector<Request> waiters_;
  std::vector<std::weak_ptr<Attachment>> attachments_;
  // By volume and the writer's name, which is left empty for those who share the disk.
  std::map<std::pair<const Volume*, std::string>, std::weak_ptr<ClaimHolder>> late_writers_;
  Timer serve_waiters_;
};

}  // namespace farblk
