// Finds and opens the disks under the search path.
#pragma once

#include <list>

#include "daemon/exports/export_opener.h"
#include "daemon/exports/name_locks.h"

namespace farblk {

// Control thread only.
class ExportSearch {
 public:
  // Gets the entry by whose rules the disk is served, or null. With an error, trying again may
  // help.
  using Found = std::function<void(const ExportEntry*, const Error*)>;

  ExportSearch(EventLoop& control, Storages& storages, const VolumeSet& volumes,
               ExportOpener& opener, ExportTable& table, const NameLocks& locks);

  // `found` may run inside the call.
  void find(const std::string& name, const Peer& peer, const std::string& session_name,
            Found found);
  void stop(const Error& why);  // Those that are under way end with it.

 private:
  struct Search {
    ExportSpec search_path;  // As it was when the search began.
    ExportDefinition definition;
    Peer peer;
    Found found;
    std::shared_ptr<Source> source;
  };
  using SearchRef = std::list<Search>::iterator;

  bool answer_if_named(SearchRef search);
  void open(SearchRef search);
  void add(SearchRef search, std::shared_ptr<const Export> exported);
  void finish(SearchRef search, const ExportEntry* entry, const Error* error = nullptr);

  Storages& storages_;
  const VolumeSet& volumes_;
  ExportOpener& opener_;
  ExportTable& table_;
  const NameLocks& locks_;
  std::list<Search> searches_;
  // Its own, so that a search path that hangs cannot keep the operator from changing the exports.
  Offloader searchers_;
};

}  // namespace farblk
