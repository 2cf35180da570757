// Holds the writes of several exports while another program takes their snapshots.
#pragma once

#include <set>

#include "core/loop/lifeline.h"
#include "daemon/exports/export_table.h"
#include "daemon/volume/standstill.h"

namespace farblk {

// Control thread only. It must outlive its leases.
class Freezes {
 public:
  Freezes(EventLoop& control, const ExportTable& table, Standstills& standstills)
      : control_(control), table_(table), standstills_(standstills) {}

  // Throws, or calls `frozen` later. It thaws when the result is destroyed, or `timeout` after it
  // has frozen, and gives up if that takes as long. The caller chooses the `id`.
  std::shared_ptr<void> begin(const std::string& id, std::span<const std::string> names,
                              std::chrono::milliseconds timeout, Done frozen);
  void thaw(const std::string& id);  // Throws if the writes have not been held until now.
  void thaw_all(std::string_view why);
  bool is_frozen(const Volume& volume) const;

 private:
  struct Freeze {
    Freeze(EventLoop& loop, std::function<void()> on_timeout)
        : deadline(loop, std::move(on_timeout)) {}

    std::string names;
    std::set<const Volume*> volumes;
    Standstills::Handle standstill;  // Null once it has ended.
    Done frozen;                     // Until that has been called.
    std::string ended_because;
    Timer deadline;
  };

  void on_reached(Freeze& freeze, Duration timeout, const Error* error);
  static void end_early(Freeze& freeze, std::string_view why);

  EventLoop& control_;
  const ExportTable& table_;
  Standstills& standstills_;
  std::map<std::string, Freeze> freezes_;
  Lifeline lifeline_;
};

}  // namespace farblk
