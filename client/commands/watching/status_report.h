// What 'farblk status' tells, gathered for people and for programs at once.
#pragma once

#include <set>

#include "client/commands/json.h"
#include "client/commands/program_state.h"
#include "client/commands/table.h"
#include "client/commands/watching/units.h"

namespace farblk::cli {

class StatusReport {
 public:
  // With names, it has only those exports, mappings and sessions, and what belongs to them.
  explicit StatusReport(const std::vector<std::string>& names);

  void add(const ProgramState& program);
  void add(const Programs::Census::Silence& program);
  void add(const UnitTrouble& trouble);

  const std::set<std::string>& unknown_names() const { return unknown_names_; }
  const std::vector<std::string>& problems() const { return problems_.lines; }
  Record json() const;
  std::string text(std::size_t columns) const;

 private:
  struct Section {
    std::string key;
    Table table;
    std::vector<Record> records;
  };
  struct Notes {
    // Does nothing without a `text`.
    void add(std::string_view kind, const std::string& name, const std::string& text);

    std::string key;
    std::vector<std::string> lines;
    std::vector<Record> records;
  };

  bool is_wanted(std::initializer_list<std::string> known_as);
  void add_export(const ProgramState& program, const Folder& one, std::size_t snapshots);
  void note_troubles_of_export(const Folder& one);
  void add_mapping(const ProgramState& program, const Folder& one);
  void add_nbd_clients(const ProgramState& program, const Folder& parent);
  void add_nvme_controllers(const ProgramState& program);
  void add_session(const ProgramState& program, const Folder& one);
  void add_path(const ProgramState& program, const Folder& session, const Folder& one);

  std::set<std::string> names_, unknown_names_;
  Section exports_{"exports",
                   Table({"EXPORT", "STATUS", ">SIZE", "MODE", ">SNAPS", "WRITER", "TARGET"})};
  Section mappings_{"mappings",
                    Table({"MAPPING", "STATUS", ">SIZE", "MODE", "EXPORT", "REPLAY", "AT"})};
  Section nbd_clients_{"nbd_clients", Table({"NBD CLIENT", "EXPORT", "THROUGH", ">CONNECTIONS",
                                             "STATE", "AT A RESTART"})};
  Section nvme_controllers_{"nvme_controllers",
                            Table({"NVME HOST", "ADDRESS", "EXPORT", ">QUEUES", "PATH", "ACCESS"})};
  Section sessions_{"sessions",
                    Table({"SESSION", "ROLE", "PEER", ">PATHS UP", ">QUEUE", "POLICY"})};
  Section paths_{"paths",
                 Table({"PATH", "ROLE", "LINK", "STATE", ">LATENCY", ">READ", ">WRITTEN"})};
  Notes problems_{"problem"}, advice_{"advice"};
  std::vector<std::string> details_;  // What a table may have shortened.
};

}  // namespace farblk::cli
