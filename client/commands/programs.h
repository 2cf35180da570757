// Finding the running programs that a subcommand is about.
#pragma once

#include "client/commands/commands.h"
#include "sysfs-like-config/control_client.h"

namespace farblk::cli {

class Programs {
 public:
  explicit Programs(Options& options);  // Adds --control.
  void choose_unless_chosen(const std::string& socket) {
    if (chosen_.empty()) chosen_ = socket;
  }

  struct Answer {
    std::string socket;
    std::vector<tree::Entry> entries;
  };
  // Asks the program named by --control, or else each that runs and has `path`. Throws if none has.
  std::vector<Answer> read(std::string_view path, int depth = tree::kWholeTree) const;
  // The same, but also throws if several have it.
  Answer read_one(std::string_view path, int depth = tree::kWholeTree) const;

  // Asks the same programs, but also tells which of them gave no such answer.
  struct Census {
    struct Silence {
      std::string socket;
      int code = 0;
      std::string message;
      std::exception_ptr error;
    };
    std::vector<Answer> answers;
    std::vector<Silence> silent;
  };
  Census take_census(std::string_view path = "", int depth = tree::kWholeTree) const;
  bool is_chosen() const { return !chosen_.empty(); }

 private:
  std::string chosen_;
};

}  // namespace farblk::cli
