// Opens the exports that are unavailable: all of them at a start, and later those that failed.
#pragma once

#include "daemon/exports/export_opener.h"

namespace farblk {

// Runs the control loop until the condition holds, or the time is up.
using RunUntil = std::function<void(const std::function<bool()>&, Duration)>;

class ExportRetries {
 public:
  // `opened` is called for each that succeeds after the start.
  ExportRetries(EventLoop& control, ExportOpener& opener, ExportTable& table,
                std::function<void()> opened)
      : control_(control), opener_(opener), table_(table), opened_(std::move(opened)) {}

  // Runs the loop until each export is open, has failed, or is taking long. Throws if the settings
  // contradict each other, or if all exports are from the command line and none can be opened.
  void open_at_start(const std::vector<ExportDefinition>& definitions, bool has_search_path,
                     const RunUntil& run_until);
  void try_again();  // Those whose pause is over.
  void end_pauses();

 private:
  struct Attempts {
    bool is_running = false;
    TimePoint first, next;
  };

  void attempt(const ExportDefinition& definition, Duration patience, const Done& done);
  void record(const ExportSpec& tried, std::shared_ptr<const Export> exported, const Error* error);

  EventLoop& control_;
  ExportOpener& opener_;
  ExportTable& table_;
  std::function<void()> opened_;
  std::map<std::string, Attempts> attempts_;
  std::size_t running_ = 0;
  bool is_started_ = false;
};

}  // namespace farblk
