#include "daemon/state_folder.h"

#include "core/log.h"

namespace farblk {
namespace {

// Syncs that overlap share the filesystem's commits, which is what makes a stop quick.
constexpr std::size_t kMostStateThreads = 64;

std::string exports_in(const std::string& state_folder) { return state_folder + "/exports"; }

}  // namespace

StateFolder::StateFolder(const std::string& path)
    : volume_files_(std::make_shared<StateDirectory>(path, kMostStateThreads)) {
  make_private_folder(path);
  const std::string folder = exports_in(path);
  auto records = std::make_shared<StateDirectory>(folder);
  std::optional<Error> obstacle;
  try {
    make_private_folder(folder);
    lock_.emplace(folder + "/lock", "the stored exports in " + folder,
                  "give each daemon a --state-dir of its own");
    records->remove_drafts(ExportStore::kRecordSuffix);
    for (const char* suffix : {".claims", ".sync-error", ".volume"})
      volume_files_->remove_drafts(suffix);
  } catch (const Error& error) {
    log::warning("{}", error.what());
    obstacle = error;
    if (error.code() == EADDRINUSE) records.reset();
  }
  export_store_ = std::make_shared<ExportStore>(records, real_storages(), obstacle);
}

std::shared_ptr<ExportStore> look_at_export_store(const std::string& state_folder) {
  return std::make_shared<ExportStore>(std::make_shared<StateDirectory>(exports_in(state_folder)),
                                       real_storages(), Error(EROFS, "this is only a check"));
}

}  // namespace farblk
