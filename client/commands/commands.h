// The subcommands of farblk. Each returns the exit status, or throws.
#pragma once

#include <string>
#include <vector>

#include "client/commands/json.h"
#include "sysfs-like-config/options.h"

namespace farblk::cli {

// What a subcommand was called with.
class Invocation {
 public:
  Invocation(std::string_view name, std::string help, std::vector<std::string> words);

  Options& options() { return options_; }
  // Once the options are declared: returns the operands, of which there must be `least` to `most`.
  // For --help it prints that and does not return.
  std::vector<std::string> parse(std::size_t least, std::size_t most);
  // Before parse(): what follows "--", which is then left out of the operands.
  std::vector<std::string> take_words_after_dashes();
  [[noreturn]] void reject(std::string_view why) const;

  // For a command that changes something. The first comes before parse(), and adds --json. The
  // second prints the outcome, or without --json only the `lines`.
  void offer_json();
  void report(bool has_changed, Record fields, const std::vector<std::string>& lines = {}) const;
  bool wants_json() const { return wants_json_; }

 private:
  std::string name_, help_;
  std::vector<std::string> words_;
  bool verbose_ = false, wants_help_ = false, wants_json_ = false;
  Options options_;
};

// Writes to standard output at once, or throws.
void print(std::string_view text);

int run(const std::vector<std::string>& words);

int run_map(Invocation& call);
int run_agent(Invocation& call);
int run_list(Invocation& call);
int run_bench(Invocation& call);
int run_unmap(Invocation& call);
int run_resume(Invocation& call);
int run_tree(Invocation& call);
int run_get(Invocation& call);
int run_set(Invocation& call);
int run_mount(Invocation& call);
int run_export_add(Invocation& call);
int run_export_set(Invocation& call);
int run_export_remove(Invocation& call);
int run_export_rename(Invocation& call);
int run_export_resize(Invocation& call);
int run_export_accept(Invocation& call);
int run_export_move(Invocation& call);
int run_export_list(Invocation& call);
int run_snapshot_create(Invocation& call);
int run_snapshot_delete(Invocation& call);
int run_snapshot_rollback(Invocation& call);
int run_snapshot_diff(Invocation& call);
int run_backup(Invocation& call);
int run_snapshot_list(Invocation& call);
int run_freeze(Invocation& call);
int run_metrics(Invocation& call);
int run_status(Invocation& call);
int run_top(Invocation& call);
int run_doctor(Invocation& call);

}  // namespace farblk::cli
