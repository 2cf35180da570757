#include "daemon/exports/search_path.h"

#include <algorithm>

#include "core/text.h"
#include "storage/local/local_storage.h"

namespace farblk {
namespace {

SearchedPlace split_search_path(const std::string& path) {
  const std::size_t mark = path.find(kSessionNameMark);
  if (mark == std::string::npos) return {path, ""};
  const std::size_t slash = path.rfind('/', mark);
  if (slash == std::string::npos) return {".", path};
  return {path.substr(0, slash + 1), path.substr(slash + 1)};
}

bool is_one_path_component(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find('/') == std::string_view::npos;
}

}  // namespace

void check_search_path(const ExportSpec& search_path) {
  PinnedFile::check_can_search();
  const std::string base = split_search_path(search_path.target).base;
  if (access((base + "/").c_str(), X_OK) != 0) {
    throw Error(errno, "cannot use the search path " + printable(base));
  }
}

std::optional<SearchedPlace> SearchedPlace::of(const ExportSpec& search_path,
                                               const std::string& name,
                                               const std::string& session_name) {
  SearchedPlace place = split_search_path(search_path.target);
  // Linux's client is used to naming a device by its absolute path.
  place.relative = name.substr(std::min(name.find_first_not_of('/'), name.size()));
  if (place.relative.empty() || (place.relative + session_name).find('\0') != std::string::npos) {
    return std::nullopt;
  }
  if (place.of_session.empty()) return place;
  if (!is_one_path_component(session_name)) return std::nullopt;
  place.of_session.replace(place.of_session.find(kSessionNameMark), kSessionNameMark.size(),
                           session_name);
  return place;
}

std::string SearchedPlace::export_name() const {
  return of_session.empty() ? relative : of_session + "/" + relative;
}

std::shared_ptr<Source> SearchedPlace::find() const {
  return local_source(PinnedFile::beneath(base, of_session, relative));
}

}  // namespace farblk
