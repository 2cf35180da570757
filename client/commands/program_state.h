// What the running programs publish, at one moment, arranged for the commands that show it.
#pragma once

#include "client/commands/programs.h"

namespace farblk::cli {

// A directory of a program's tree. What it lacks reads as empty, or as zero.
class Folder {
 public:
  Folder() = default;
  explicit Folder(const std::vector<tree::Entry>& entries);  // A whole tree.

  const Folder& at(std::string_view path) const;
  const std::vector<Folder>& children() const { return children_; }
  const std::string& name() const { return name_; }
  const std::string& text(std::string_view path) const { return at(path).text_; }
  std::vector<std::uint64_t> numbers(std::string_view path) const;  // One for each word.
  std::uint64_t number(std::string_view path, std::size_t word = 0) const;

 private:
  std::string name_, text_;
  std::vector<Folder> children_;  // Sorted by name.
};

struct ProgramState {
  std::string socket;
  Folder root;

  bool is_daemon() const { return !root.at("rtrs-server").name().empty(); }
  const std::vector<Folder>& exports() const { return root.at("exports").children(); }
  const std::vector<Folder>& sessions() const {
    return root.at(is_daemon() ? "rtrs-server" : "rtrs-client").children();
  }
  // Each has its attributes in "rnbd".
  const std::vector<Folder>& mappings() const {
    return root.at("rnbd-client/ctl/devices").children();
  }
};

std::vector<ProgramState> states_of(const std::vector<Programs::Answer>& answers);

bool is_snapshot(const Folder& exported);
bool is_under_way(const Folder& move);  // An export's "move", which it may lack.

// A path's counters, or the sum of a session's.
struct Traffic {
  std::uint64_t reads = 0, read_bytes = 0, writes = 0, write_bytes = 0, in_flight = 0;
};
Traffic traffic_of_path(const Folder& path);
Traffic traffic_of_session(const Folder& session);

}  // namespace farblk::cli
