// An operator changes a stored export and its snapshots while mappings start, the store fails and
// the daemon is killed. The table, the store and the disks must agree afterwards.
#include <fmt/ranges.h>

#include "core/log.h"
#include "tests/sim/scenario.h"
#include "tests/sim/server.h"
#include "tests/sim/user.h"

namespace farblk::sim {
namespace {

class CommandScenario {
 public:
  CommandScenario(std::uint64_t seed, Sabotage sabotage) : world_(seed), sabotage_(sabotage) {
    ledger_.medium_of = [this](const std::string&) -> Medium& { return medium_; };
    site_.put(kTarget, [this] { return make_storage(world_, hardware_, medium_, medium_.id); });
    site_.hides_snapshots = sabotage == Sabotage::survey_of_snapshots;
    // It gets half way, and may then fail.
    site_.on_rollback = [this] {
      has_rolled_back_ = true;
      is_half_rolled_back_ = world_.one_in(2);
      if (is_half_rolled_back_) throw Error(EIO, "cannot roll back");
    };
    restart();
  }

  Outcome run() {
    for (std::uint64_t left = 4 + world_.below(8); left > 0 && world_.violation().empty(); --left) {
      restore_export();
      const std::uint64_t choice = world_.below(10);
      if (choice < 3) {
        change_while_a_mapping_starts();
      } else if (choice < 7) {
        change_under_a_fault();
      } else if (choice == 7) {
        roll_back_under_a_fault();
      } else if (choice == 8) {
        rename_under_a_fault();
      } else {
        lose_state_directory();
      }
      pass(3s);
      check_agreement();
    }
    return {.violation = world_.violation(), .snapshots = snapshots_, .commands = commands_};
  }

 private:
  using enum ExportCommands::Removal;
  static constexpr const char* kTarget = "/disk";

  ExportCommands& commands() { return server_->exports().commands(); }
  SnapshotCommands& snapshots() { return server_->exports().snapshots(); }
  const ExportTable& table() { return server_->exports().table(); }

  void pass(Duration time) {
    world_.run_until([] { return false; }, time);
  }

  bool succeeds(const Answer& answer) {
    if (!world_.run_until([&] { return answer->has_value(); }, 60s))
      world_.report("a command has never ended");
    commands_ += *answer == "" ? 1 : 0;
    return *answer == "";
  }

  void restart() {
    server_.reset();
    if (sabotage_ == Sabotage::mark_of_rollback)
      site_.volume_files->falsify = [](StateRecord& record) { record.erase("rolling-back-to"); };
    server_ = std::make_unique<SimServer>(world_, network_, site_, SimServer::Options());
  }

  Answer add() {
    return server_->command(
        [this](const Done& done) { server_->exports().add({sim_export("disk", kTarget)}, done); });
  }

  Answer set(const std::string& option) {
    return server_->command(
        [this, option](const Done& done) { commands().set("disk", {&option, 1}, done); });
  }

  Answer remove(ExportCommands::Removal removal) {
    return server_->command(
        [this, removal](const Done& done) { commands().remove("disk", removal, done); });
  }

  // As a command would that did not hold new users back from its check until its end.
  Answer remove_carelessly() {
    return server_->command([this](const Done& done) {
      if (!server_->exports().attachments().describe_users(*server_->exported("disk")).empty())
        throw Error(EBUSY, "it is in use");
      commands().remove("disk", forced, done);
    });
  }

  void restore_export() {
    if (!succeeds(table().named("disk") == nullptr ? add() : set("rw")))
      world_.report("the export could not be restored");
  }

  // Either the command is refused, or the mapping finds the export as the command has left it.
  void change_while_a_mapping_starts() {
    const bool removes = world_.one_in(2);
    log::info("a mapping starts during '{}'", removes ? "remove" : "set ro");
    User user(world_, network_, ledger_, 0, {.paths = {"tcp://a0"}}, {.export_name = "disk"});
    user.paused = true;
    user.start();
    pass(world_.up_to(2ms));
    const bool is_careless = sabotage_ == Sabotage::hold_on_new_users;
    const bool has_changed = succeeds(!removes      ? set("ro")
                                      : is_careless ? remove_carelessly()
                                                    : remove(if_unused));
    pass(3s);
    if (has_changed && (removes ? user.evidence().opened : user.evidence().writable))
      world_.report("a command for an unused export has taken it from a mapping");
    if (!has_changed && user.state() != RemoteState::open)
      world_.report("a command that was refused has disturbed a mapping");
    user.crash();
    pass(4s + kSimGrace);
  }

  Answer give_any_command() {
    const std::string name = fmt::format("s{}", world_.below(3));
    const std::uint64_t choice = world_.below(6);
    if (choice == 0) return set(fmt::format("iops={}", world_.below(1000)));
    if (choice == 1) return remove(forced);
    return server_->command([this, name, creates = choice < 4](const Done& done) {
      creates ? snapshots().create("disk", name, false, done)
              : snapshots().erase("disk", name, false, done);
    });
  }

  void change_under_a_fault() {
    const std::uint64_t fault = world_.below(4);
    log::info("two commands under fault {}", fault);
    MemoryFiles& files = *site_.export_files;
    const std::array answers{give_any_command(), give_any_command()};
    pass(world_.up_to(25ms));
    if (fault == 0) return restart();
    files.is_full = fault == 1;
    files.fails_late = fault == 2;
    for (const Answer& answer : answers) succeeds(answer);
    files.is_full = files.fails_late = false;
  }

  // Nobody gets a disk that is half done, and a mapping that was away does not resume on it.
  void roll_back_under_a_fault() {
    log::info("a rollback");
    const auto snapshot = [this](const Done& done) {
      snapshots().create("disk", "base", false, done);
    };
    succeeds(server_->command(snapshot));
    const AccessMode mode = world_.one_in(2) ? AccessMode::read_only : AccessMode::read_write;
    User absent(world_, network_, ledger_, 0, {.paths = {"tcp://a0"}},
                {.export_name = "disk", .mode = mode});
    absent.paused = ledger_.blocking_is_justified = true;
    absent.start();
    world_.run_until([&] { return absent.state() == RemoteState::open; }, 10s);
    absent.crash();
    pass(4s + kSimGrace);

    has_rolled_back_ = false;
    server_->command([this](const Done& done) { snapshots().roll_back("disk", "base", done); });
    pass(world_.up_to(30ms));
    if (world_.one_in(2)) restart();
    User newcomer(world_, network_, ledger_, 1, {.paths = {"tcp://b0"}},
                  {.export_name = "disk", .mode = AccessMode::read_only});
    newcomer.paused = true;
    newcomer.start();
    world_.run_until([&] { return newcomer.state() == RemoteState::open; }, 300s);
    if (is_half_rolled_back_) world_.report("the disk was served, or left, half rolled back");
    newcomer.crash();
    pass(4s);

    absent.start();
    pass(3s);
    if (has_rolled_back_ && absent.state() != RemoteState::blocked)
      world_.report("a mapping has resumed on a disk that was rolled back");
    absent.crash();
    pass(4s + kSimGrace);
  }

  // The export has one of its two names, and all its snapshots have that one too.
  void rename_under_a_fault() {
    log::info("a rename");
    const std::size_t before = table().snapshots_of("disk").size();
    const auto rename = [this](const char* from, const char* to) {
      return server_->command([=, this](const Done& done) { commands().rename(from, to, done); });
    };
    MemoryFiles& files = *site_.export_files;
    // The store takes only so many more records.
    files.on_save = [&files, left = world_.below(4)](const StateRecord&) mutable {
      files.is_full = left-- == 0;
    };
    succeeds(rename("disk", "other"));
    files.on_save = nullptr;
    files.is_full = false;
    if (world_.one_in(2)) restart();
    if (table().named("other") != nullptr && !succeeds(rename("other", "disk")))
      world_.report("a rename has left the old name behind");
    if (table().size() != 1 + before || table().snapshots_of("disk").size() != before)
      world_.report("a rename has lost or doubled a snapshot");
  }

  void lose_state_directory() {
    log::info("the state directory is lost");
    server_.reset();
    site_.volume_files = std::make_shared<MemoryFiles>();
    site_.export_files = std::make_shared<MemoryFiles>();
    restart();
    restore_export();
  }

  void expect_equal(const std::set<std::string>& listed, const std::set<std::string>& other,
                    std::string_view what) {
    if (listed == other) return;
    world_.report(fmt::format("the table has [{}], but {} [{}]", fmt::join(listed, " "), what,
                              fmt::join(other, " ")));
  }

  void check_agreement() {
    const auto describe = [](const ExportEntry& entry) {
      return fmt::format("{},{}", entry.spec.name, fmt::join(entry.spec.option_words(), ","));
    };
    std::set<std::string> listed;
    std::set<std::string> stored;
    for (const auto& [name, entry] : table().named()) listed.insert(describe(entry));
    for (const ExportEntry& entry :
         ExportStore(site_.export_files, site_, Error(EROFS, "a check")).load())
      stored.insert(describe(entry));
    expect_equal(listed, stored, "a restart would find");

    if (table().named("disk") == nullptr) return;
    std::set<std::string> usable;
    std::set<std::string> on_disk;
    for (const ExportEntry* entry : table().snapshots_of("disk")) {
      if (entry->exported && rules_of(table(), *entry) != nullptr) usable.insert(entry->spec.name);
    }
    for (const FoundSnapshot& found : site_.snapshots_of(kTarget))
      on_disk.insert("disk@" + found.name);
    expect_equal(usable, on_disk, "the disk has");
    snapshots_ += usable.size();
  }

  World world_;
  Sabotage sabotage_;
  SimNetwork network_{world_};
  Hardware hardware_;
  Medium medium_{.id = "disk"};
  Site site_{world_};
  Ledger ledger_;
  std::unique_ptr<SimServer> server_;
  std::uint64_t snapshots_ = 0, commands_ = 0;
  bool has_rolled_back_ = false, is_half_rolled_back_ = false;
};

}  // namespace

Outcome run_command_scenario(std::uint64_t seed, Sabotage sabotage) {
  return CommandScenario(seed, sabotage).run();
}

}  // namespace farblk::sim
