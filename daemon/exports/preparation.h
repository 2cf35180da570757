// Opens a whole set of exports, for a reload or a check: all or none.
#pragma once

#include "daemon/exports/export_opener.h"
#include "daemon/exports/name_locks.h"

namespace farblk {

// It keeps what is unchanged. Nobody sees the result before it is installed in the table.
// Destroying it cancels it, which `done` may do.
class Preparation {
 public:
  using Prepared = std::function<void(ExportTable::Contents, const Error*)>;

  Preparation(EventLoop& control, ExportOpener& opener, const ExportTable& table,
              const NameLocks& locks, const std::vector<ExportDefinition>& wanted,
              const std::optional<ExportSpec>& search_path, Duration patience, Prepared done);

 private:
  std::optional<Error> clash_with_commands(const ExportDefinition& definition) const;
  void open_next();
  void finish(const Error* error);

  ExportOpener& opener_;
  const ExportTable& table_;
  const NameLocks& locks_;
  std::vector<ExportDefinition> wanted_;
  std::size_t next_ = 0;
  Duration patience_;
  ExportTable::Contents contents_;
  Prepared done_;
  Offloader checker_;
  Lifeline lifeline_;
};

}  // namespace farblk
