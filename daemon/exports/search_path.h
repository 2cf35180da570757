// A folder whose files and devices are exported under their own names.
#pragma once

#include <optional>

#include "daemon/exports/export_spec.h"
#include "storage/managed_storage.h"

namespace farblk {

// May block. Throws if no disk could ever be found under it.
void check_search_path(const ExportSpec& search_path);

// Where a client's name for a disk leads.
struct SearchedPlace {
  // Empty if the names could not be those of a file under the search path.
  static std::optional<SearchedPlace> of(const ExportSpec& search_path, const std::string& name,
                                         const std::string& session_name);

  std::string export_name() const;
  std::shared_ptr<Source> find() const;  // May block, and throws.

  std::string base;
  std::string of_session;  // Within `base`. Empty if all sessions share one folder.
  std::string relative;
};

}  // namespace farblk
