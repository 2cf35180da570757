// Opens the exports that are unavailable: all of them at a start, and later those that failed.
#pragma once

#include "core/loop/system_loop.h"
#include "daemon/exports/export_table.h"

namespace farblk {

class ExportRetries {
 public:
  ExportRetries(SystemLoop& control, ExportTable& table) : control_(control), table_(table) {}

  // Runs the loop until each export is open, has failed, or is taking long. Throws if the settings
  // contradict each other, or if all exports are from the command line and none can be opened.
  void open_at_start(const std::vector<ExportDefinition>& definitions, bool has_search_path);
  // Tries those whose pause is over. `opened` is called for each that succeeds.
  void try_again(const std::function<void()>& opened);
  void end_pauses();

 private:
  struct Attempts {
    bool is_running = false;
    TimePoint first, next;
  };

  void attempt(const ExportDefinition& definition, Duration patience, const Done& done);
  void record(const ExportEntry& result, const Error* error);

  SystemLoop& control_;
  ExportTable& table_;
  std::map<std::string, Attempts> attempts_;
  std::size_t running_ = 0;
  bool is_started_ = false;
};

}  // namespace farblk
