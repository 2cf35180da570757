#include "daemon/exports/export_retries.h"

#include <algorithm>

#include "core/log.h"

namespace farblk {
namespace {

// At a start, a disk has the daemon to itself for the first of these, and all slow ones together
// get the second.
constexpr std::chrono::milliseconds kHeadStart{100};
constexpr std::chrono::seconds kStartPatience{3};
constexpr Duration kLongestRetryPause = std::chrono::seconds(10);

}  // namespace

void ExportRetries::open_at_start(const std::vector<ExportDefinition>& definitions,
                                  bool has_search_path, const RunUntil& run_until) {
  struct Outcome {
    bool has_opened_any = false;
    std::optional<Error> first_failure, contradiction;
  };
  const auto outcome = std::make_shared<Outcome>();
  for (const ExportDefinition& definition : in_opening_order(definitions)) {
    const std::string& name = definition.spec.name;
    table_.put({definition, nullptr, "it is still being opened", true});
    const bool is_in_settings = definition.origin == ExportOrigin::settings;
    attempt(definition, StorageOptions().patience, [=](const Error* error) {
      if (error == nullptr) return void(outcome->has_opened_any = true);
      const Error named = of_export(name, *error);
      if (!outcome->first_failure) outcome->first_failure = named;
      if (is_in_settings && dynamic_cast<const Contradiction*>(error) != nullptr)
        outcome->contradiction = named;
    });
    run_until([&] { return !attempts_[name].is_running; }, kHeadStart);
  }
  run_until([this] { return running_ == 0; }, kStartPatience);
  if (outcome->contradiction) throw Error(*outcome->contradiction);

  // Whoever has mistyped a path is better served by an exit than by a daemon with nothing to
  // exported.
  const auto is_typed = [](const ExportDefinition& one) { return one.place == kCommandLine; };
  if (!has_search_path && !definitions.empty() && std::ranges::all_of(definitions, is_typed)) {
    run_until([&] { return running_ == 0 || outcome->has_opened_any; }, std::chrono::years(100));
    if (!outcome->has_opened_any) throw Error(*outcome->first_failure);
  }
  for (const auto& [name, entry] : table_.named()) {
    if (!entry.exported) log::error("export {} is unavailable: {}", name, entry.obstacle);
  }
  is_started_ = true;
}

void ExportRetries::try_again() {
  std::erase_if(attempts_, [this](const auto& known) {
    const ExportEntry* entry = table_.named(known.first);
    return !known.second.is_running && (entry == nullptr || entry->exported);
  });
  for (const auto& [name, entry] : table_.named()) {
    if (entry.exported || entry.spec.target.empty()) continue;
    const Attempts& attempts = attempts_[name];
    if (attempts.is_running && !entry.is_being_opened) {
      ExportEntry slow = entry;
      slow.is_being_opened = true;
      table_.put(std::move(slow));
    }
    if (attempts.is_running || control_.now() < attempts.next) continue;
    attempt(entry, Duration::zero(), [](const Error*) {});
  }
}

void ExportRetries::end_pauses() {
  for (auto& [name, attempts] : attempts_) attempts.first = attempts.next = {};
}

void ExportRetries::attempt(const ExportDefinition& definition, Duration patience,
                            const Done& done) {
  Attempts& attempts = attempts_[definition.spec.name];
  attempts.is_running = true;
  if (attempts.first == TimePoint()) attempts.first = control_.now();
  ++running_;
  opener_.open(definition, patience,
               [this, &attempts, done, spec = definition.spec](
                   std::shared_ptr<const Export> exported, const Error* error) {
                 --running_;
                 attempts.is_running = false;
                 const TimePoint now = control_.now();
                 attempts.next = now + std::min((now - attempts.first) / 8, kLongestRetryPause);
                 record(spec, std::move(exported), error);
                 done(error);
               });
}

void ExportRetries::record(const ExportSpec& tried, std::shared_ptr<const Export> exported,
                           const Error* error) {
  const std::string& name = tried.name;
  const ExportEntry* current = table_.named(name);
  // It may have been changed or removed meanwhile.
  if (current == nullptr || current->exported || !current->spec.is_opened_like(tried)) return;
  ExportEntry entry = *current;
  entry.is_being_opened = false;
  if (error == nullptr) {
    entry.exported = std::move(exported);
    if (is_started_) log::info("export {}: it is available now", name);
  } else if (std::exchange(entry.obstacle, error->what()) != entry.obstacle && is_started_) {
    log::error("export {} is unavailable: {}", name, entry.obstacle);
  }
  table_.put(std::move(entry));
  if (error == nullptr && is_started_) opened_();
}

}  // namespace farblk
