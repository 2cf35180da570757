#include "client/commands/program_state.h"

#include <algorithm>

#include "core/text.h"

namespace farblk::cli {

Folder::Folder(const std::vector<tree::Entry>& entries) {
  for (const tree::Entry& entry : entries) {
    if (entry.path.empty()) continue;
    // Parents come first and in order, so an entry belongs to the latest folder at each level.
    Folder* folder = this;
    for (const std::string_view name : split(entry.path, '/')) {
      auto& children = folder->children_;
      if (children.empty() || children.back().name_ != name) children.emplace_back().name_ = name;
      folder = &children.back();
    }
    folder->text_ = entry.text;
  }
}

const Folder& Folder::at(std::string_view path) const {
  static const Folder nothing;
  const Folder* folder = this;
  for (const std::string_view name : split(path, '/')) {
    const auto found =
        std::ranges::lower_bound(folder->children_, name, std::less(), &Folder::name_);
    if (found == folder->children_.end() || found->name_ != name) return nothing;
    folder = &*found;
  }
  return *folder;
}

std::vector<std::uint64_t> Folder::numbers(std::string_view path) const {
  std::vector<std::uint64_t> values;
  for (const std::string_view word : split(text(path), ' '))
    values.push_back(parse_number(word).value_or(0));
  return values;
}

std::uint64_t Folder::number(std::string_view path, std::size_t word) const {
  const auto values = numbers(path);
  return word < values.size() ? values[word] : 0;
}

std::vector<ProgramState> states_of(const std::vector<Programs::Answer>& answers) {
  std::vector<ProgramState> states;
  states.reserve(answers.size());
  for (const auto& [socket, entries] : answers) states.push_back({socket, Folder(entries)});
  return states;
}

bool is_snapshot(const Folder& exported) { return !exported.text("snapshot_of").empty(); }

bool is_under_way(const Folder& move) {
  const std::string& state = move.text("state");
  return !state.empty() && state != "done" && state != "failed" && state != "cancelled";
}

Traffic traffic_of_path(const Folder& path) {
  auto counters = path.numbers("stats/rdma");
  counters.resize(5);
  // A client has the requests in flight as a fifth number, and a server in a file of their own.
  return {counters[0], counters[1], counters[2], counters[3],
          counters[4] + path.number("stats/in_flight")};
}

Traffic traffic_of_session(const Folder& session) {
  Traffic total;
  for (const Folder& path : session.at("paths").children()) {
    const Traffic traffic = traffic_of_path(path);
    total.reads += traffic.reads;
    total.read_bytes += traffic.read_bytes;
    total.writes += traffic.writes;
    total.write_bytes += traffic.write_bytes;
    total.in_flight += traffic.in_flight;
  }
  return total;
}

}  // namespace farblk::cli
