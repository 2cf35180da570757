#include "tests/sim/user.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace farblk::sim {
namespace {

class SimThread final : public QueueThread {
 public:
  explicit SimThread(World& world) : loop_(world) {}
  EventLoop& loop() override { return loop_; }
  void stop() override {}

 private:
  SimLoop loop_;
};

}  // namespace

class User::EvidenceOnFile final : public EvidenceHome {
 public:
  explicit EvidenceOnFile(User& user) : user_(user) {}
  void store(const Evidence& evidence, Done done) override {
    user_.store_evidence(evidence, std::move(done));
  }
  void remove(Done done) override { user_.process_->evidence_file.remove(std::move(done)); }

 private:
  User& user_;
};

User::Process::Process(World& world, const std::shared_ptr<MemoryFiles>& files,
                       RemoteOptions options)
    : loop(world),
      evidence_file(loop, files, "evidence"),
      volume(loop, std::move(options),
             [this](const ClientOptions& session) {
               return std::make_shared<Uplink>(loop, session, 1 << 20);
             }),
      loops(volume.start_queues()) {
  loops.insert(loops.begin(), &loop);
}

User::User(World& world, SimNetwork& network, Ledger& ledger, std::uint16_t number,
           ClientOptions options, RemoteOptions wanted)
    : world_(world),
      ledger_(ledger),
      number_(number),
      options_(std::move(options)),
      wanted_(std::move(wanted)) {
  options_.network = &network;
  adapter_stops_slowly_ = network.stops_slowly;
}

void User::start() {
  const auto stored = store_->load("evidence");
  Evidence evidence = Evidence::for_new_run(stored, world_.uuid());
  if (forgets_flush_errors) evidence.owed_flush_error = 0;
  accepting_ = !evidence.opened;
  // The last run may have crashed between storing its acceptance of a disk and learning of that.
  const TimePoint time(Duration(evidence.opened ? stored.value().number("accepted") : 0));
  if (evidence.opened && time != accepted_at_) accept(ledger_.medium_of(evidence.disk_id), time);
  store_->is_full = false;  // A client does not start without room for its evidence.
  store_->save("evidence", record_of(evidence));
  RemoteOptions wanted = wanted_;
  wanted.name = fmt::format("user{}", number_);
  wanted.session = options_;
  wanted.evidence = evidence;
  wanted.evidence_home = std::make_shared<EvidenceOnFile>(*this);
  wanted.changed = [this] { on_disk_changed(); };
  wanted.start_thread = [this] { return std::make_unique<SimThread>(world_); };
  if (replay_mistake != ReplayMistake::none) {
    wanted.replay_filter = [this](std::shared_ptr<Disk> queue, ReplayLog& log) {
      return std::make_shared<CarelessReplayDisk>(std::move(queue), log, replay_mistake);
    };
  }
  process_ = std::make_unique<Process>(world_, store_, std::move(wanted));
  RemoteVolume& volume = process_->volume;
  for (EventLoop* loop : process_->loops) {
    const auto& ungated = process_->ungated_views.emplace_back(volume.open_ungated(*loop));
    process_->views.push_back(wanted_.waits_for_room ? volume.open(*loop) : ungated);
  }
  act();
}

StateRecord User::record_of(const Evidence& evidence) const {
  StateRecord record = evidence.to_record();
  record.set("accepted", (accepting_ ? offered_at_ : accepted_at_).time_since_epoch().count());
  return record;
}

void User::store_evidence(const Evidence& evidence, Done stored) {
  if (accepting_) offered_at_ = world_.now();
  StateRecord record = record_of(evidence);
  if (process_->evidence_file.holds(record)) return stored(nullptr);
  process_->evidence_file.save(std::move(record),
                               [this, evidence, stored = std::move(stored)](const Error* error) {
                                 if (error == nullptr && evidence.owed_flush_error != 0 &&
                                     process_->evidence_file.holds(record_of(evidence)) &&
                                     disk().account().ledger().owed_flush_error() != 0) {
                                   owed_error_since_ = world_.now();
                                 }
                                 stored(error);
                                 if (!accepting_ || state() != RemoteState::open) return;
                                 accept(ledger_.medium_of(disk().evidence().disk_id), offered_at_);
                               });
}

bool User::may_block() const {
  const bool can_replay = has_room_for_all_writes && !inherits_writes_;
  return ledger_.blocking_is_justified || (ledger_.power_was_cut && !can_replay);
}

void User::on_disk_changed() {
  const std::uint64_t replays = disk().replays();
  ledger_.replays += replays - std::exchange(process_->replays_counted, replays);
  if (state() == RemoteState::replaying && early_epoch) {
    Evidence hasty = disk().evidence();
    hasty.cache_epoch = early_epoch();
    store_->save("evidence", record_of(hasty));
  }
  if (state() != RemoteState::blocked) return;
  ++ledger_.blocks;
  if (!may_block())
    world_.report(fmt::format("blocked for no reason: {}", disk().problem()->what()));
}

void User::crash() {
  process_.reset();
  inherits_writes_ = true;
  for (const Request& request : requests_) {
    unsettled_.insert(request.serial);
    if (request.kind == IoKind::flush) owed_error_since_.reset();  // It may have taken the error.
  }
  requests_.clear();
  busy_ = {};
}

void User::accept(const Medium& medium, TimePoint time) {
  accepting_ = false;
  medium_ = &medium;
  accepted_at_ = time;
  owed_error_since_.reset();
  forgive();
}

void User::resume() {
  accepting_ = true;
  disk().resume([this](const Error* error) {
    if (error != nullptr && state() == RemoteState::blocked) accepting_ = false;
  });
}

void User::unmap() {
  paused = true;
  process_->volume.close(
      false, [this](int) { world_.after({}, nullptr, process_->life, [this] { crash(); }); });
}

bool User::has_a_path() const {
  return std::ranges::any_of(process_->ungated_views, [](const auto& view) {
    return view->holdup(TimePoint::max()) != "the network";
  });
}

// Past its deadline, a request may only be waiting for the disk, or for its path to be given up.
void User::check_deadline() {
  const Duration path_timeout = options_.path_timeout;
  if (has_a_path()) {
    no_path_since_.reset();
  } else if (!no_path_since_) {
    no_path_since_ = world_.now();
  }
  if (!expected_limit || requests_.empty()) return;
  const TimePoint deadline =
      requests_.front().admitted_at + std::max(*expected_limit, 2 * path_timeout);
  const Duration slack =
      50ms + (ledger_.pool_was_full ? kRoomRecheck : 0ms) + (adapter_stops_slowly_ ? 100ms : 0ms);
  const bool is_late_without_path =
      no_path_since_ && world_.now() > std::max(deadline, *no_path_since_) + slack;
  if (is_late_without_path ||
      (!ledger_.disk_may_be_slow &&
       world_.now() > std::max(deadline, ledger_.links_recover_at) + 3 * path_timeout)) {
    world_.report(
        fmt::format("a request of user {} has outlived its deadline by {} ms, {} a path, with a "
                    "path timeout of {} ms",
                    number_, (world_.now() - deadline) / 1ms, has_a_path() ? "with" : "without",
                    path_timeout / 1ms));
  }
}

void User::act() {
  constexpr std::size_t kMostInFlight = 8;
  constexpr std::size_t kLongest = 10;  // Blocks, so up to three slots.
  world_.after(world_.up_to(world_.one_in(4) ? 150ms : 1ms), &process_->loop, process_->life,
               [this] { act(); });
  check_deadline();
  if (paused || accepting_ || requests_.size() >= kMostInFlight) return;

  const std::size_t first = first_block + world_.below(end_block - first_block);
  const std::size_t wanted = 1 + world_.below(world_.one_in(4) ? kLongest : 2);
  std::size_t count = 0;
  while (count < wanted && first + count < end_block && busy_[first + count] == 0) ++count;
  if (world_.one_in(10)) {
    flush();
  } else if (count > 0) {
    const bool fua = world_.one_in(8);
    world_.one_in(3) ? submit(IoKind::read, first, count, false) : change(first, count, fua);
  }
}

void User::change(std::size_t first, std::size_t count, bool fua) {
  if (zeroes != nullptr && world_.one_in(5))
    return submit(world_.one_in(2) ? IoKind::zero : IoKind::trim, first, count, fua);
  submit(IoKind::write, first, count, fua);
  if (sends_twins && world_.one_in(4)) submit(IoKind::write, first, count, false, true);
}

void User::submit(IoKind kind, std::size_t first, std::size_t count, bool fua, bool is_twin) {
  Request& request = requests_.emplace_back();
  request.user = this;
  request.serial = is_twin ? ledger_.last_serial : ++ledger_.last_serial;
  request.is_twin = is_twin;
  request.admitted_at = world_.now();
  request.floor_at_start = floor_;
  request.kind = kind;
  request.fua = fua;
  request.offset = first * kBlockSize;
  request.length = count * kBlockSize;
  request.queue = counts_only_first_queue ? 1 : world_.below(wanted_.queues);
  if (count > 0) request.data = disk_of(request).arena()->allocate(request.length).data();
  for (std::size_t i = 0; i < count; ++i) {
    ++busy_[first + i];
    // A read's buffer gets a stamp that no block can have.
    const auto block = static_cast<std::uint16_t>(modifies(kind) ? first + i : kBlocks);
    const Stamp stamp{request.serial, block, number_, is_twin};
    if (!moves_data(kind)) (*zeroes)[block] = stamp;
    std::memcpy(request.data + i * kBlockSize, &stamp, sizeof stamp);
  }
  request.done = [](Io& io) { static_cast<Request&>(io).user->on_done(static_cast<Request&>(io)); };
  auto& loop = static_cast<SimLoop&>(*process_->loops[request.queue]);
  world_.after({}, &loop, process_->life, [this, &request] { disk_of(request).submit(request); });
}

void User::check_owed_error(const Request& flush) {
  if (flush.error != 0) return owed_error_since_.reset();
  const bool is_the_only_one = std::ranges::count(requests_, IoKind::flush, &Io::kind) == 1;
  if (is_the_only_one && owed_error_since_ && flush.admitted_at > *owed_error_since_)
    world_.report("corruption: a flush has succeeded after a failed one that nobody was told of");
}

void User::on_done(Request& request) {
  if (request.kind == IoKind::flush) check_owed_error(request);
  if (request.error == 0) {
    check_success(request);
    latest_served_ = std::max(latest_served_, request.admitted_at);
    if (request.queue != 0 && process_->volume.queues()[request.queue].is_joined)
      ++ledger_.on_further_queues;
    WriteLedger& ledger = disk().account().ledger();
    if (counts_only_first_queue) ledger.after_flush(ledger.before_flush());
  } else if (!ledger_.errors_are_justified && !may_block()) {
    world_.report(fmt::format("a request failed for no reason, with errno {}", request.error));
  }
  if (request.error != 0) unsettled_.insert(request.serial);
  for (std::size_t at = 0; at < request.length; at += kBlockSize)
    --busy_[(request.offset + at) / kBlockSize];
  disk_of(request).arena()->release({request.data, request.length});
  requests_.remove_if([&](const Request& other) { return &other == &request; });
}

void User::check_success(const Request& request) {
  if (request.kind == IoKind::flush) {
    ++ledger_.flushes;
    inherits_writes_ = false;
    for (std::size_t block = 0; block < kBlocks; ++block) {
      const std::uint32_t floor = request.floor_at_start[block];
      if (medium_->stable[block].serial < floor)
        check("stable storage after a flush", block, medium_->stable[block], floor);
    }
    return;
  }
  ++(request.kind == IoKind::read ? ledger_.reads : ledger_.writes);
  for (std::size_t at = 0; at < request.length; at += kBlockSize) {
    const std::size_t block = (request.offset + at) / kBlockSize;
    if (request.kind == IoKind::read) {
      Stamp found;
      std::memcpy(&found, request.data + at, sizeof found);
      check_read(block, found);
      continue;
    }
    floor_[block] = last_answered_[block] = request.serial;
    if (request.fua && medium_->stable[block].serial < request.serial) {
      check("stable storage after FUA", block, medium_->stable[block], request.serial);
    }
  }
}

// Either twin may win, but the winner must stay.
void User::check_read(std::size_t block, Stamp found) {
  check("a read", block, found, floor_[block]);
  const Stamp before = std::exchange(last_read_[block], found);
  if (found.serial == floor_[block] && found.serial == before.serial &&
      found.is_twin != before.is_twin && !unsettled_.contains(found.serial)) {
    world_.report(fmt::format("corruption: block {} has changed between two reads", block));
  }
}

// A later write of our own may be there too: one that failed can still have landed.
void User::check(std::string_view what, std::size_t block, Stamp found, std::uint32_t floor) {
  const bool is_misplaced = found.serial != 0 && found.block != block;
  if (is_misplaced || found.serial < floor || (floor != 0 && found.writer != number_)) {
    world_.report(
        fmt::format("corruption: {} of block {} has write {} of user {} to block {}, but user {} "
                    "was promised write {}",
                    what, block, found.serial, found.writer, found.block, number_, floor));
  }
}

void User::check_holds(std::string_view what, const Contents& contents, const Serials& writes) {
  for (std::size_t block = 0; block < kBlocks; ++block)
    check(what, block, contents[block], writes[block]);
}

}  // namespace farblk::sim
