// The exports on offer and who may use them.
#pragma once

#include <list>
#include <mutex>

#include "daemon/exports/export_entry.h"
#include "daemon/volume/volume_set.h"

namespace farblk {

// Control thread only, except for list() and allows().
class ExportTable final : public ExportCatalog {
 public:
  using Entries = std::map<std::string, ExportEntry>;
  struct Contents {
    Entries named;
    std::optional<ExportSpec> search_path;
  };
  // Both get their result, or the reason for failure.
  using Prepared = std::function<void(Contents, const Error*)>;
  using Opened = std::function<void(const ExportEntry&, const Error*)>;

  ExportTable(EventLoop& control, VolumeSet& volumes, Duration slow_request = {},
              Duration outage_limit = {});

  // Opens what is new in the settings, and keeps what is unchanged. Nobody sees the result before
  // install(). A later call takes the place of an unfinished one, whose `done` never runs.
  void prepare(const std::vector<ExportDefinition>& wanted,
               const std::optional<ExportSpec>& search_path, Duration patience, Prepared done);
  void cancel_preparing() { preparation_.reset(); }
  // Takes the place of the exports that came from the settings.
  void install(Contents contents);

  // Opens one export's disk. Nobody sees the result before put().
  void open(const ExportDefinition& definition, Duration patience, const Opened& done);
  void put(ExportEntry entry);  // In the place of any with its name.
  void erase(const std::string& name);
  // While the result exists, no reload or other command can take the name. Throws if one has.
  // Nor does the search path lead to `new_file`.
  std::shared_ptr<void> reserve(const std::string& name, std::string new_file);
  bool has_reserved_name_starting(const std::string& prefix) const;

  // For the end: lets go of every volume, and has all who ask try again later.
  void withdraw_all();
  // Forgets the exports under the search path that nobody has open or holds.
  void forget_unused();
  // Answers those who wait for an export that is no longer being opened, or have waited too long.
  void serve_waiters();

  const Entries& named() const { return contents_.named; }
  const ExportEntry* named(const std::string& name) const;  // Or null.
  std::vector<ExportEntry> entries() const;                 // Also those under the search path.
  std::size_t size() const { return contents_.named.size() + found_.size(); }
  // Null if nobody may open it: a snapshot whose export has gone, or one with a damaged record.
  const AccessRules* rules_of(const ExportDefinition& definition) const;
  const std::optional<ExportSpec>& search_path() const { return contents_.search_path; }
  void warn_of_mixed_sharing() const;
  // The one export that the peer may see, snapshots aside. Empty if there is not just one.
  std::string only_name_for(const Peer& peer) const;

  void find(const std::string& name, const Peer& peer, const std::string& session_name,
            Found found) override;
  std::vector<std::shared_ptr<const Export>> list(const Peer& peer) override;
  bool allows(const Export& offer, const Peer& peer) override;

 private:
  struct Preparation;
  struct Search {
    ExportSpec search_path;  // As it was when the search began.
    ExportSpec spec;
    Peer peer;
    Found found;
    std::shared_ptr<Source> source;
  };
  struct Waiter {
    std::string name;
    Peer peer;
    Found found;
    TimePoint until;
  };
  using SearchRef = std::list<Search>::iterator;

  std::shared_ptr<const Export> make_offer(const ExportSpec& spec, std::shared_ptr<Volume> volume,
                                           const Export* predecessor) const;
  void find_named(Waiter waiter);
  std::optional<Error> refusal_to_open(const ExportSpec& spec, const std::string& path) const;
  void complete(ExportEntry& entry) const;
  Right right_to(const ExportEntry& entry, const Peer& peer) const;
  bool is_for(const ExportEntry& entry, const Peer& peer) const {
    return right_to(entry, peer) != Right::none;
  }
  // Null unless the peer has a right to it.
  std::shared_ptr<const Export> offer_to(const ExportEntry& entry, const Peer& peer) const;
  // With a peer, the one that gives it the most.
  const ExportEntry* named_entry_for(const Volume* volume, const Peer* peer = nullptr) const;

  std::optional<Error> clash_with_commands(const ExportDefinition& definition) const;
  void prepare_next();
  void finish_preparing(const Error* error);

  void search(const std::string& name, const Peer& peer, const std::string& session_name,
              Found found);
  void open_found(SearchRef search);
  void add_found(SearchRef search, std::shared_ptr<Volume> volume);
  bool answer_if_named(SearchRef search);
  void finish_search(SearchRef search, std::shared_ptr<const Export> offer,
                     const Error* error = nullptr);

  EventLoop& control_;
  VolumeSet& volumes_;
  Duration slow_request_, outage_limit_;
  mutable std::mutex mutex_;  // Held by other threads to read, and by the control thread to write.
  Contents contents_;
  std::vector<ExportEntry> found_;  // Under the search path.
  bool is_withdrawn_ = false;
  std::map<std::string, std::string> reserved_;
  std::vector<Waiter> waiters_;
  std::shared_ptr<Preparation> preparation_;
  std::list<Search> searches_;
  // Apart, so that a search path that hangs cannot keep the operator from changing the exports.
  Offloader for_operator_, for_searches_;
};

// How long a change to a running daemon waits for the lock on a disk. An operator is waiting too.
inline constexpr std::chrono::milliseconds kLivePatience{100};

// Writable ones first, so that a disk that is also exported read-only is locked before it is read.
std::vector<ExportDefinition> in_opening_order(const std::vector<ExportDefinition>& definitions);

}  // namespace farblk
