#include "tests/sim/scenario.h"

#include <fmt/format.h>

#include <set>

#include "core/log.h"
#include "tests/sim/direct_user.h"
#include "tests/sim/server.h"
#include "tests/sim/storage_series.h"
#include "tests/sim/user.h"

namespace farblk::sim {
namespace {

class Scenario {
 public:
  Scenario(std::uint64_t seed, Sabotage sabotage, bool is_about_deadlines)
      : world_(seed), sabotage_(sabotage), is_about_deadlines_(is_about_deadlines) {
    network_.fakes_fences = sabotage == Sabotage::fence;
    network_.disguises_servers = sabotage == Sabotage::fence_past_late_welcome;
    network_.stops_slowly = seed % 2 == 0;
    network_.hides_slow_stops = sabotage == Sabotage::stop_of_adapter;
    network_.dawdles = world_.one_in(4);
    if (sabotage == Sabotage::generation_of_migration) role_ = Role::migrates;
    if (sabotage == Sabotage::generation_of_sharers) role_ = Role::shares;
    network_.hides_earlier_writes = sabotage == Sabotage::generation_of_migration ||
                                    sabotage == Sabotage::generation_of_sharers;
    network_.vouches_for_replay = sabotage == Sabotage::replay_over_other_writers;
    if (is_about_replay()) role_ = Role::writes_alone;
    state_files().forgets_claims = sabotage == Sabotage::stored_claim;
    state_files().falsify = [sabotage](StateRecord& record) {
      if (sabotage == Sabotage::replay_before_snapshot) record.set("writer.0.flushed", 1);
      if (sabotage == Sabotage::record_of_replacement) record.erase("storage");
    };
    site_.skips_standstills = sabotage == Sabotage::gate_of_snapshot;
    if (world_.one_in(4)) hardware_.smallest_write = 4 * kBlockSize;
    hardware_.modifies_without_lock = sabotage == Sabotage::range_lock;
    hardware_.syncs_only_own_writes = sabotage == Sabotage::flush_of_all_queues;
    hardware_.names_cache_after_boot = sabotage == Sabotage::replay_after_remount;
    hardware_.stalls = !is_about_deadlines && world_.one_in(2);
    ledger_.disk_may_be_slow = hardware_.stalls || network_.dawdles;
    hardware_.on_write = [this](const Medium& medium, Stamp stamp) { check_write(medium, stamp); };
    if (sabotage == Sabotage::sticky_sync_error) {
      hardware_.on_sync_start = [this] {
        server_->volume().syncs().clear_error([](const Error*) {});
      };
    }
    ledger_.medium_of = [this](const std::string& id) -> Medium& {
      return media_[id.starts_with(media_[0].id) ? 0 : 1];
    };
    start_server();
    add_user('a', role_).end_block = kPartnersFirstBlock;
    owner().start();
    // Its source has gone by now. At its first open it would rightly join any rival.
    if (role_ == Role::migrates)
      await("the first open", [&] { return owner().medium() != nullptr; });
  }

  Outcome run() {
    // Each seed has its own few kinds of fault, so that no kind always hides another.
    std::vector<const Fault*> faults;
    const std::size_t kinds =
        is_about_deadlines_ || world_.one_in(3) ? kNetworkFaults : kFaults.size();
    while (faults.empty()) {
      for (const Fault& fault : std::span(kFaults).first(kinds)) {
        if (world_.one_in(3)) faults.push_back(&fault);
      }
    }
    if (sabotage_ != Sabotage::none) faults = faults_that_expose(sabotage_, faults);
    // Most other faults give a reason to block, after which a needless block goes unseen.
    if (sabotage_ == Sabotage::none && !is_about_deadlines_ && world_.one_in(5))
      faults = faults_that_expose(Sabotage::replay_cuts_beneath_failed_writes, faults);
    for (std::uint64_t left = 3 + world_.below(10); left > 0 && world_.violation().empty();
         --left) {
      pass(world_.up_to(world_.one_in(2) ? 3s : 100ms));
      const Fault& fault = *faults[world_.below(faults.size())];
      log::info("fault: {}", fault.name);
      (this->*fault.inject)();
      last_upheaval_ = world_.now();
      if (world_.one_in(2)) repair();
    }
    if (world_.violation().empty()) finish();
    return {world_.violation(),
            world_.fingerprint(),
            ledger_.reads,
            ledger_.writes,
            ledger_.flushes,
            ledger_.blocks,
            ledger_.on_further_queues,
            ledger_.snapshots,
            ledger_.replays,
            0,
            storages_.moves()};
  }

 private:
  struct Fault {
    std::string_view name;
    void (Scenario::*inject)();
    std::set<Sabotage> exposes;  // Picking such faults only shortens the search.
  };
  enum class Role : std::uint8_t { writes_alone, migrates, shares };
  static const std::array<Fault, 34> kFaults;
  static constexpr std::size_t kNetworkFaults = 6;  // The first of them.
  static constexpr Duration kPatience = 300s;
  static constexpr std::size_t kAmpleMemory = 2 << 20;
  static constexpr std::size_t kPartnersFirstBlock = kBlocks - 2;

  static std::vector<const Fault*> faults_that_expose(Sabotage sabotage,
                                                      const std::vector<const Fault*>& otherwise) {
    std::vector<const Fault*> faults;
    for (const Fault& fault : kFaults) {
      if (fault.exposes.contains(sabotage)) faults.push_back(&fault);
    }
    return faults.empty() ? otherwise : faults;
  }

  bool is_about_queues() const { return sabotage_ >= Sabotage::flush_of_all_queues; }
  bool is_about_replay() const {
    return sabotage_ >= Sabotage::replay_keeps_before_the_answer && !is_about_queues();
  }
  MemoryFiles& state_files() const { return *site_.volume_files; }
  User& owner() { return users_.front(); }
  void pass(Duration time) {
    world_.run_until([] { return false; }, time);
  }
  void await(std::string_view what, const std::function<bool()>& condition) {
    if (!world_.run_until(condition, kPatience))
      world_.report(fmt::format("stuck waiting for {}", what));
  }

  User& add_user(char letter, Role role) {
    ClientOptions options{.policy = static_cast<Policy>(world_.below(3)),
                          .checksum = world_.one_in(4),
                          .outage_limit = kForever};
    const bool has_queues = (world_.one_in(2) || is_about_queues()) &&
                            sabotage_ != Sabotage::replay_keeps_its_own_ledger;
    // It would catch the forgery.
    if (network_.hides_earlier_writes || is_about_queues() || network_.vouches_for_replay)
      options.checksum = false;
    for (std::uint64_t path = 0, count = 1 + world_.below(3); path < count; ++path) {
      options.paths.push_back(fmt::format("tcp://{}{}{}", letter, path,
                                          path > 0 && world_.one_in(4) ? "?standby" : ""));
    }
    if (world_.one_in(2)) options.session_name = fmt::format("user{}", users_.size());
    // A partner's failed write could land after it has left, among those of the next partner.
    const bool has_limit = letter != 'c' && (is_about_deadlines_ || world_.one_in(4));
    const std::chrono::seconds limit(1 + 3 * world_.below(2));
    if (has_limit) ledger_.errors_are_justified = true;
    if (has_limit && sabotage_ != Sabotage::deadline) options.outage_limit = limit;
    last_writes_.emplace_back();
    constexpr std::array<std::size_t, 5> kMemory{0, 20 << 10, kAmpleMemory, kAmpleMemory,
                                                 kAmpleMemory};
    RemoteOptions wanted{
        .export_name = role == Role::shares ? "alias" : "disk",
        .mode = role == Role::migrates ? AccessMode::migration : AccessMode::read_write,
        .queues = has_queues ? 2 + world_.below(2) : 1,
        .replay = {kMemory[world_.below(kMemory.size())], 0ms},
        .waits_for_room = !world_.one_in(3)};
    if (world_.one_in(2)) wanted.replay.idle_flush = 10ms * (1 + world_.below(100));
    User& user = users_.emplace_back(world_, network_, ledger_, users_.size(), options, wanted);
    user.forgets_flush_errors = sabotage_ == Sabotage::stored_flush_error;
    user.has_room_for_all_writes = role != Role::shares && wanted.replay.memory == kAmpleMemory;
    if (letter == 'a') give_habits(user);
    user.counts_only_first_queue = sabotage_ == Sabotage::count_of_all_queues;
    if (has_limit) user.expected_limit = limit;
    return user;
  }

  void give_habits(User& user) {
    // A read-modify-write would turn a zero into data without a stamp.
    if (hardware_.smallest_write == kBlockSize) user.zeroes = &hardware_.zeroes;
    if (is_about_replay() && sabotage_ <= Sabotage::replay_denies_gaps) {
      user.replay_mistake =
          static_cast<ReplayMistake>(1 + static_cast<int>(sabotage_) -
                                     static_cast<int>(Sabotage::replay_keeps_before_the_answer));
    }
    user.sends_twins = user.replay_mistake == ReplayMistake::none ||
                       user.replay_mistake == ReplayMistake::lets_writes_overlap;
    if (sabotage_ == Sabotage::replay_stores_epoch_early)
      user.early_epoch = [this] { return server_->volume().claims().cache_epoch(); };
  }

  // Promises 2, 4 and 5: a write never lands on a later one, and only on the disk that its user
  // accepted, and only if nobody else has written to that since.
  void check_write(const Medium& medium, Stamp stamp) {
    User& user = users_[stamp.writer];
    // An NBD client keeps no evidence. It takes the disk as it is at its first write.
    if (direct_user_ && &user == &users_.back() && user.medium() == nullptr)
      user.accept(medium, world_.now());
    const Stamp old = medium.cached[stamp.block];
    // A replay may undo a write that was never answered.
    const bool undoes_unanswered =
        medium.is_set_back[stamp.block] && stamp.serial >= user.last_answered(stamp.block);
    if (old.serial > stamp.serial &&
        (old.writer == stamp.writer ? !undoes_unanswered : stamp.serial <= user.handed_over_at)) {
      world_.report(
          fmt::format("corruption: write {} landed on write {}", stamp.serial, old.serial));
    }
    if (&medium != user.medium()) {
      world_.report(fmt::format("corruption: user {} wrote to the wrong disk", stamp.writer));
    }
    const std::size_t index = &medium - media_.data();
    for (std::size_t other = 0; other < users_.size(); ++other) {
      const bool are_partners = partners_.contains(other) && partners_.contains(stamp.writer);
      if (other != stamp.writer && !are_partners &&
          last_writes_[other][index] > user.accepted_at()) {
        world_.report(fmt::format("corruption: user {} wrote over user {}", stamp.writer, other));
      }
    }
    last_writes_[stamp.writer][index] = world_.now();
  }

  void start_server() {
    const unsigned number = storages_.valid();
    const std::string target = storages_.place(number);
    ExportSpec disk = sim_export("disk", target);
    disk.sync = world_.one_in(8);
    disk.waits_for_room = sabotage_ != Sabotage::wait_for_room;
    ExportSpec alias = sim_export("alias", sabotage_ == Sabotage::claims_across_names
                                               ? storages_.place(number, "-alias")
                                               : target);
    alias.shared = true;
    network_.fixed_round.reset();
    if (sabotage_ == Sabotage::fence_of_all_queues) network_.fixed_round = 1;
    // Nobody may have changed its path since the disk has moved.
    const std::string first_path = world_.one_in(2) ? target : storages_.place(0);
    server_.emplace(
        world_, network_, site_,
        SimServer::Options{.queue_depth = static_cast<std::uint32_t>(1 + world_.below(12)),
                           .exports = {sim_export("unused", first_path), disk, alias}});
  }

  // A daemon that dies between a failed sync and its record forgets it. That is a documented limit.
  void let_sync_error_be_stored() {
    const std::string name = SyncQueue::record_name(media_[mounted_].id);
    world_.run_until([&] { return !hardware_.sync_has_failed || state_files().load(name); }, 30s);
    hardware_.sync_has_failed = false;
  }

  void stop_server() {
    let_sync_error_be_stored();
    server_.reset();
    await("the file lock", [&] { return hardware_.writes_in_flight.empty(); });
    pass(world_.up_to(world_.one_in(4) ? 3s : 10ms));
  }

  void cycle_power() {
    let_sync_error_be_stored();
    network_.mute_server();
    hardware_.power = new_life();
    for (const auto& land : std::exchange(hardware_.writes_in_flight, {})) land(true);
    ++hardware_.boots;
    for (Medium& medium : media_) medium.lose_power(world_);
    stop_server();
    start_server();
  }

  void hold_route() {
    network_.hold_route(fmt::format("a{}", world_.below(3)), world_.up_to(3500ms));
  }
  void hold_connection() { network_.hold_connection(world_.up_to(5s)); }
  void cut_connection() { network_.cut_connection(); }
  void cut_client_end() { network_.cut_client_end(world_.up_to(2s)); }
  void isolate_owner() {
    const Duration time = world_.up_to(9s);
    for (const char* route : {"a0", "a1", "a2"}) network_.hold_route(route, time);
  }

  void lower_mtu() {
    ledger_.links_recover_at = network_.small_packets_until();
    network_.pass_only_small_packets(world_.up_to(15s), world_.one_in(2));
  }

  // None of these four gives a reason to block, or to fail a request before its deadline.
  void stall_disk() {
    ledger_.disk_may_be_slow = true;
    hardware_.stalled_until = world_.now() + world_.up_to(12s);
  }
  MemoryFiles& either_store() { return world_.one_in(3) ? owner().store() : state_files(); }
  void stall_store() {
    world_.stall(*either_store().helpers(), world_.up_to(12s));
    if (world_.one_in(2)) kill_daemon();
  }
  void fill_store() {
    MemoryFiles& store = either_store();
    store.is_full = true;
    if (world_.one_in(2)) isolate_owner();
    world_.after(world_.up_to(15s), nullptr, life_, [&store] { store.is_full = false; });
    if (world_.one_in(2)) kill_daemon();
  }
  void withdraw_export() {
    if (world_.one_in(2)) kill_daemon();
    server_->withdraw_exports(world_.up_to(12s));
  }

  void limit_export() {
    ledger_.disk_may_be_slow = true;
    if (!server_->exported("disk")) return;
    const auto throttle = server_->exported("disk")->throttle;
    throttle->set({.requests_per_second = 1 + world_.below(40)});
    world_.after(world_.up_to(12s), nullptr, life_, [throttle] { throttle->set({}); });
  }

  void fill_pool() {
    ledger_.disk_may_be_slow = ledger_.pool_was_full = true;
    hardware_.full_until = world_.now() + world_.up_to(12s);
  }

  // Otherwise the mapping may not yet have found out that its disk is another, or another's.
  bool is_owner_served() {
    return owner().state() == RemoteState::open && owner().has_had_an_answer_since(last_upheaval_);
  }

  void take_snapshot() {
    ledger_.disk_may_be_slow = true;
    if (is_owner_served()) take_snapshot_now(false);
  }
  void cut_power_before_snapshot() {
    ledger_.disk_may_be_slow = true;
    // Those who share a disk keep no copies, so there is nothing to wait for.
    if (!is_owner_served() || role_ == Role::shares) return;
    cut_power();
    take_snapshot_now(true);
  }
  void take_snapshot_now(bool may_be_refused) {
    // The owner was promised the writes that have been answered by now.
    const bool is_owners = owner().medium() == &media_[mounted_];
    site_.on_copy = [this, promised = is_owners ? owner().answered_writes() : User::Serials()] {
      check_snapshot(promised);
    };
    if (sabotage_ == Sabotage::flush_of_snapshot)
      server_->volume().syncs().clear_error([](const Error*) {});
    SnapshotCommands& commands = server_->exports().snapshots();
    const auto succeeds = [this](const Answer& answer) {
      await("a snapshot command", [&] { return answer->has_value(); });
      return *answer == "";
    };
    if (succeeds(server_->command(
            [&](const Done& done) { commands.create("unused", "now", false, done); }))) {
      ++ledger_.snapshots;
      const auto erase = [&](const Done& done) { commands.erase("unused", "now", false, done); };
      // A move has the export to itself for each attempt to switch.
      for (int attempt = 0; !succeeds(server_->command(erase)) && world_.violation().empty();
           ++attempt) {
        if (!has_moved_ || attempt == 100) world_.report("a snapshot could not be deleted");
        pass(1s);
      }
    } else if (!ledger_.errors_are_justified && !may_be_refused && !has_moved_) {
      world_.report("a snapshot failed for no reason");
    }
  }

  // A reflink shares what is on the disk, so it misses a page that a failed sync has left clean.
  void check_snapshot(const User::Serials& promised) {
    if (!hardware_.writes_in_flight.empty())
      world_.report("corruption: a write was under way during a snapshot");
    const Medium& medium = media_[mounted_];
    Contents copy;
    for (std::size_t block = 0; block < kBlocks; ++block)
      copy[block] = medium.dirty[block] ? medium.cached[block] : medium.stable[block];
    owner().check_holds("a snapshot", copy, promised);
  }

  // It goes on under the faults that follow.
  void move_disk() {
    ledger_.disk_may_be_slow = has_moved_ = true;
    server_->move(storages_.place_new(), world_.one_in(3) ? 1000 * (1 + world_.below(50)) : 0);
    if (world_.one_in(2)) return;
    pass(world_.up_to(60ms));
    if (world_.one_in(3)) return server_->cancel_move();
    world_.one_in(2) ? kill_daemon() : cut_power();
  }

  void kill_daemon() {
    stop_server();
    start_server();
  }

  // One path hears from a dead daemon while another has writes on their way to its successor.
  void outlive_daemon() {
    network_.hold_next_welcome(1500ms + world_.up_to(1500ms));
    kill_daemon();
    pass(world_.up_to(100ms));
    kill_daemon();
    pass(world_.up_to(600ms));
    network_.hold_route(fmt::format("a{}", world_.below(2)), 2s + world_.up_to(1500ms));
    pass(3s);
  }

  void reboot_server() {
    state_files().is_full = false;  // A shutdown that cannot be recorded is no clean one.
    const Answer has_shut_down = server_->shut_down();
    await("a clean shutdown", [&] { return has_shut_down->has_value(); });
    cycle_power();
  }

  void cut_power() {
    ledger_.power_was_cut = true;
    cycle_power();
  }

  // The cache goes with the mount, while the host runs on.
  void remount() {
    ledger_.power_was_cut = true;
    stop_server();
    ++hardware_.mounts;
    for (Medium& medium : media_) medium.lose_power(world_);
    start_server();
  }

  void cut_power_with_no_room() {
    cut_power();
    if (world_.one_in(2)) limit_export();
    fill_pool();
    if (sabotage_ != Sabotage::replay_waits_for_room) return;
    ledger_.errors_are_justified = true;
    hardware_.error_when_full = EIO;
  }

  void cut_power_until_mid_replay() {
    cut_power();
    world_.run_until([&] { return owner().state() == RemoteState::replaying; }, 5s);
    pass(world_.up_to(4ms));
  }
  void cut_power_twice() {
    cut_power_until_mid_replay();
    cut_power();
  }
  void crash_in_replay() {
    cut_power_until_mid_replay();
    crash_client();
  }

  // The owner stands still, as the source of a migration does, while a partner uses all blocks.
  void hand_over_and_cut_power() {
    if (!is_owner_served() || owner().expected_limit) return;
    owner().paused = true;
    await("the owner's I/O", [&] { return owner().is_idle(); });
    owner().handed_over_at = ledger_.last_serial;
    owner().forgive();
    bring_partner_from(0);
    if (world_.one_in(2)) {
      owner().paused = false;
      pass(world_.up_to(7s));
    }
    cut_power();
    owner().paused = false;
  }

  // The target goes on where its source left off, so it must find all that the source has written.
  void cut_power_in_migration() {
    if (role_ == Role::shares || has_had_rival_ || !is_owner_served()) return;
    ledger_.blocking_is_justified = true;
    User& target = add_partner(kPartnersFirstBlock);
    if (world_.run_until([&] { return target.has_had_an_answer_since({}); }, 5s)) {
      if (sabotage_ == Sabotage::write_through_of_migration)
        const_cast<std::atomic<bool>&>(server_->volume().claims().writes_through()) = false;
      const TimePoint joined_at = world_.now();
      pass(world_.up_to(1s));
      const bool has_stayed = owner().has_had_an_answer_since(joined_at);
      const User::Serials promised = owner().answered_writes();
      cut_power();
      const TimePoint cut_at = world_.now();
      if (world_.run_until([&] { return target.has_had_an_answer_since(cut_at); }, 5s) &&
          has_stayed)
        owner().check_holds("the target's disk", media_[mounted_].cached, promised);
    }
    dismiss_partner(target);
  }

  // Once its partner has gone, the owner is a writer like any other: a power cut is a pause.
  void give_up_migration() {
    if (role_ == Role::shares || has_had_rival_ || !is_owner_served()) return;
    const bool could_replay = owner().may_replay();
    const bool was_justified = ledger_.blocking_is_justified;
    bring_partner();
    pass(10s);
    const TimePoint alone_at = world_.now();
    if (!world_.run_until([&] { return owner().has_had_an_answer_since(alone_at); }, 5s)) return;
    ledger_.blocking_is_justified = was_justified;
    if (could_replay && !ledger_.errors_are_justified && !was_justified)
      await("the end of the migration",
            [&] { return !server_->volume().claims().writes_through(); });
    cut_power();
  }

  // The application pauses, the idle flush fails, and the mapping restarts once that is mended.
  void fail_idle_flush() {
    owner().paused = true;
    await("the owner's I/O", [&] { return owner().is_idle(); });
    fail_sync();
    pass(3s);
    repair();
    crash_client();
    owner().paused = false;
  }

  void swap_disk() {
    ledger_.blocking_is_justified = true;
    stop_server();
    mounted_ = 1 - mounted_;
    start_server();
  }

  void fail_sync() {
    // A shutdown whose flush fails is no clean one.
    ledger_.errors_are_justified = ledger_.blocking_is_justified = true;
    ledger_.disk_may_be_slow = true;  // Its answer waits for the state store.
    hardware_.fail_next_sync = true;
  }

  void crash_client() {
    if (world_.one_in(2)) network_.mute_routes('a');
    owner().crash();
    pass(world_.up_to(world_.one_in(4) ? 6s : 5ms));
    owner().start();
  }

  void release_claim() {
    ledger_.blocking_is_justified = true;
    server_->volume().claims().release_all([](const Error*) {});
  }

  // Another client tries its luck, often while the owner is cut off.
  void bring_rival() {
    ledger_.blocking_is_justified = true;
    has_had_rival_ = true;
    if (!world_.one_in(4)) isolate_owner();
    pass(world_.up_to(7s));
    // Two that share may overwrite each other, so the model would have nothing to check.
    const bool shares =
        role_ != Role::shares && world_.one_in(3) && !std::exchange(has_had_sharing_rival_, true);
    User& rival = add_user('b', shares ? Role::shares : Role::writes_alone);
    rival.start();
    pass(world_.up_to(2s));
    rival.paused = true;
    if (world_.one_in(2) && world_.run_until([&] { return rival.is_idle(); }, 10s)) {
      rival.unmap();
      world_.run_until([&] { return !rival.is_running(); }, 10s);
    }
    rival.crash();
  }

  // A second writer by consent, on blocks of its own: another sharer, or the target of a migration.
  void bring_partner() { bring_partner_from(kPartnersFirstBlock); }
  void bring_partner_from(std::size_t first_block) {
    // A migration would just as well join a rival that has crashed with writes on their way.
    if (role_ != Role::shares && has_had_rival_) return;
    if (role_ != Role::shares) ledger_.blocking_is_justified = true;
    User& partner = add_partner(first_block);
    pass(world_.up_to(1s));
    if (world_.one_in(2)) world_.one_in(2) ? kill_daemon() : cut_connection();
    pass(world_.up_to(1s));
    dismiss_partner(partner);
  }
  User& add_partner(std::size_t first_block) {
    partners_.insert(users_.size());
    User& partner = add_user('c', role_ == Role::shares ? Role::shares : Role::migrates);
    partner.first_block = first_block;
    partner.start();
    return partner;
  }
  void dismiss_partner(User& partner) {
    partner.paused = true;
    await("the partner's I/O", [&] { return partner.is_idle(); });
    if (world_.one_in(2)) {
      partner.unmap();
      world_.run_until([&] { return !partner.is_running(); }, 10s);
    }
    partner.crash();
  }

  void bring_nbd_client() {
    ledger_.blocking_is_justified = true;
    if (!world_.one_in(4)) isolate_owner();
    pass(world_.up_to(7s));
    const std::uint16_t number = users_.size();
    add_user('d', Role::writes_alone);  // Never started: it only stands for it in the model.
    direct_user_.emplace(world_, *server_, ledger_, number, sabotage_ != Sabotage::gate);
    pass(world_.up_to(1s));
    if (world_.one_in(2)) {
      release_claim();
      repair();
      pass(world_.up_to(1s));
    }
    direct_user_->leave();
    await("the NBD client's writes", [&] { return direct_user_->has_left(); });
    if (direct_user_->has_left()) direct_user_.reset();
  }

  // What an operator does about failing I/O. Either step gives up what was promised before.
  void repair() {
    const bool has_sync_error = server_->volume().syncs().error() != 0;
    const RemoteState state = owner().state();
    if (state == RemoteState::rejected) {
      owner().crash();
      owner().start();
    }
    if (!has_sync_error && state != RemoteState::blocked) return;
    if (sabotage_ == Sabotage::sticky_sync_error && has_sync_error) return;
    owner().paused = true;
    await("the owner's I/O", [&] { return owner().is_idle(); });
    if (has_sync_error) {
      const auto is_cleared = std::make_shared<bool>();
      hardware_.sync_has_failed = false;
      server_->volume().syncs().clear_error([is_cleared](const Error*) { *is_cleared = true; });
      await("the state store", [&] { return *is_cleared; });
      media_[mounted_].drop_clean_pages();
      if (owner().medium() == &media_[mounted_]) owner().forgive();
    }
    if (owner().state() == RemoteState::blocked) owner().resume();
    owner().paused = false;
  }

  void finish() {
    hardware_.fail_next_sync = network_.dawdles = false;
    pass(2s);
    // Liveness: with the faults over, a flush succeeds before long.
    for (int attempt = 0;; ++attempt) {
      repair();
      owner().paused = true;
      await("the owner's I/O", [&] { return owner().is_idle(); });
      const std::uint64_t flushes = ledger_.flushes;
      if (owner().state() == RemoteState::open) owner().flush();
      await("the last flush", [&] { return owner().is_idle(); });
      if (ledger_.flushes != flushes) break;
      if (attempt == 100) world_.report("the mapping never worked again");
      if (!world_.violation().empty()) return;
      pass(1s);
    }
    media_[mounted_].lose_power(world_);
    owner().check_holds("the final disk", media_[mounted_].stable, owner().answered_writes());
  }

  World world_;
  Sabotage sabotage_;
  bool is_about_deadlines_;
  Role role_ = world_.one_in(2) ? Role::writes_alone : static_cast<Role>(world_.below(3));
  SimNetwork network_{world_};
  Hardware hardware_;
  std::array<Medium, 2> media_{{{.id = "first"}, {.id = "second"}}};
  std::size_t mounted_ = 0;
  Site site_{world_};
  StorageSeries storages_{
      world_,
      site_,
      hardware_,
      sabotage_,
      [this]() -> Medium& { return media_[mounted_]; },
      [this] { return media_[sabotage_ == Sabotage::identity_check ? 0 : mounted_].id; }};
  std::optional<SimServer> server_;
  Ledger ledger_;
  std::deque<User> users_;
  std::optional<DirectUser> direct_user_;
  std::set<std::size_t> partners_{0};  // The owner, and those who write beside it by consent.
  bool has_had_rival_ = false, has_had_sharing_rival_ = false, has_moved_ = false;
  TimePoint last_upheaval_;
  Life life_ = new_life();
  std::vector<std::array<TimePoint, 2>> last_writes_;  // By user and medium.
};

const std::array<Scenario::Fault, 34> Scenario::kFaults{{
    {"a route is held", &Scenario::hold_route, {Sabotage::fence, Sabotage::fence_of_all_queues}},
    {"a connection is held",
     &Scenario::hold_connection,
     {Sabotage::fence, Sabotage::fence_of_all_queues}},
    {"a connection is cut",
     &Scenario::cut_connection,
     {Sabotage::replay_cuts_beneath_failed_writes}},
    {"a connection is cut at the client's end",
     &Scenario::cut_client_end,
     {Sabotage::fence, Sabotage::stop_of_adapter}},
    {"the owner is cut off", &Scenario::isolate_owner},
    {"only small packets pass",
     &Scenario::lower_mtu,
     {Sabotage::deadline, Sabotage::replay_cuts_beneath_failed_writes}},
    {"the daemon is killed", &Scenario::kill_daemon, {Sabotage::stored_claim}},
    {"a Welcome outlives its daemon",
     &Scenario::outlive_daemon,
     {Sabotage::fence_past_late_welcome}},
    {"the server reboots", &Scenario::reboot_server},
    {"the server loses power",
     &Scenario::cut_power,
     {Sabotage::count_of_all_queues, Sabotage::replay_keeps_before_the_answer,
      Sabotage::replay_trusts_pieces_from_before, Sabotage::replay_retires_too_much,
      Sabotage::replay_overlooks_fua, Sabotage::replay_overlooks_zeroes,
      Sabotage::replay_overlooks_trims, Sabotage::replay_lets_writes_overlap,
      Sabotage::replay_cuts_beneath_failed_writes, Sabotage::replay_denies_gaps}},
    {"the disk is swapped", &Scenario::swap_disk, {Sabotage::identity_check}},
    {"a sync fails",
     &Scenario::fail_sync,
     {Sabotage::sticky_sync_error, Sabotage::flush_of_snapshot}},
    {"the disk stalls", &Scenario::stall_disk},
    {"a state store stalls", &Scenario::stall_store},
    {"a state store is full", &Scenario::fill_store},
    {"the export is missing", &Scenario::withdraw_export},
    {"the client crashes", &Scenario::crash_client},
    {"the claim is released", &Scenario::release_claim},
    {"a rival maps the disk",
     &Scenario::bring_rival,
     {Sabotage::claims_across_names, Sabotage::generation_of_migration,
      Sabotage::generation_of_sharers, Sabotage::stored_claim}},
    {"a partner maps the disk", &Scenario::bring_partner},
    {"an NBD client writes", &Scenario::bring_nbd_client, {Sabotage::gate}},
    {"the export is limited", &Scenario::limit_export},
    {"a snapshot is taken",
     &Scenario::take_snapshot,
     {Sabotage::gate_of_snapshot, Sabotage::flush_of_snapshot}},
    {"the power fails again in mid-replay",
     &Scenario::cut_power_twice,
     {Sabotage::replay_cuts_beneath_failed_writes}},
    {"the client crashes in mid-replay",
     &Scenario::crash_in_replay,
     {Sabotage::replay_stores_epoch_early}},
    {"the power fails after a migration",
     &Scenario::hand_over_and_cut_power,
     {Sabotage::replay_over_other_writers, Sabotage::replay_keeps_its_own_ledger}},
    {"the power fails during a migration",
     &Scenario::cut_power_in_migration,
     {Sabotage::write_through_of_migration}},
    {"the power fails after a failed migration", &Scenario::give_up_migration},
    {"the filesystem is mounted anew", &Scenario::remount, {Sabotage::replay_after_remount}},
    {"a snapshot is taken after a power cut",
     &Scenario::cut_power_before_snapshot,
     {Sabotage::replay_before_snapshot}},
    {"the pool is full", &Scenario::fill_pool, {Sabotage::wait_for_room}},
    {"a replay finds the pool full",
     &Scenario::cut_power_with_no_room,
     {Sabotage::replay_waits_for_room}},
    {"the disk is moved",
     &Scenario::move_disk,
     {Sabotage::record_of_replacement, Sabotage::tracking_of_move, Sabotage::flush_of_move}},
    {"an idle flush fails", &Scenario::fail_idle_flush, {Sabotage::stored_flush_error}},
}};

}  // namespace

Outcome run_scenario(std::uint64_t seed, Sabotage sabotage) try {
  return Scenario(seed, sabotage, false).run();
} catch (const Abort& abort) {
  return {abort.violation};
}

Outcome run_deadline_scenario(std::uint64_t seed, Sabotage sabotage) {
  return Scenario(seed, sabotage, true).run();
}

}  // namespace farblk::sim
