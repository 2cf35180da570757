// A host that keeps no evidence and no copies, as over NVMe. It sends a write again on its other
// path without waiting, and comes back from an outage as if nothing had happened. It must go on if
// nothing has, and must never write to a disk that is not as it left it.
#include <cstring>

#include "core/log.h"
#include "tests/sim/scenario.h"
#include "tests/sim/server.h"

namespace farblk::sim {
namespace {

class HostScenario {
 public:
  HostScenario(std::uint64_t seed, Sabotage sabotage) : world_(seed), sabotage_(sabotage) {
    hardware_.on_write = [](const Medium&, Stamp) {};
    hardware_.on_sync_start = [] {};
    site_.put("/disk", [this] { return make_storage(world_, hardware_, *medium_, medium_->id); });
    start_daemon();
    reboot_host();
  }

  Outcome run() {
    for (std::uint64_t left = 2 + world_.below(6); left > 0 && world_.violation().empty(); --left) {
      for (std::uint64_t count = world_.below(4); count > 0; --count)
        world_.one_in(3) ? fail_over() : write_as_host();
      check("a write that was sent again has landed on a newer one");
      if (world_.one_in(2)) pass(world_.up_to(3s));
      go_through_outage();
    }
    return {.violation = world_.violation(), .writes = serial_, .returns = returns_};
  }

 private:
  struct Path {
    std::shared_ptr<Attachment> attachment;
    std::shared_ptr<GatedDisk> view;
    bool is_given_up = false;  // By the host. The daemon may not know yet.
    bool has_ended = false;
    bool flushes = false;  // Each write.
  };
  struct Write : Io {
    Stamp stamp;
    std::array<std::byte, kBlockSize> contents{};
    bool has_ended = false;
  };

  void await(const std::function<bool()>& condition) {
    if (world_.run_until(condition, 60s)) return;
    throw Abort{world_.violation().empty() ? "a step of a host's story has never ended"
                                           : world_.violation()};
  }

  void pass(Duration time) {
    world_.run_until([] { return false; }, time);
  }

  void check(std::string_view mishap) {
    if (!std::ranges::equal(known_, medium_->cached, &Stamp::is_same_write))
      world_.report(fmt::format("corruption: {}", mishap));
  }

  void start_daemon() {
    server_.emplace(world_, network_, site_,
                    SimServer::Options{.exports = {sim_export("disk", "/disk")}});
  }

  Path* attach(Intent intent, Path& path) {
    bool is_answered = false;
    server_->exports().attachments().attach(
        "disk", std::move(intent),
        [&](const std::shared_ptr<Attachment>& attachment, const Denial&) {
          path.attachment = attachment;
          is_answered = true;
        });
    await([&] { return is_answered; });
    if (!path.attachment) return nullptr;
    path.view = path.attachment->open(
        server_->worker(), {[] { return std::vector{Peer()}; }, [](auto, GatedDisk&) {}});
    return &path;
  }

  // Null if it is refused.
  Path* connect() {
    Path& path = paths_.emplace_back();
    const auto confirm = [this, &path](const std::function<void(bool)>& answer) {
      if (path.is_given_up && sabotage_ != Sabotage::confirmation_of_path) return;
      server_->control().after(world_.up_to(5ms), [answer] { answer(true); });
    };
    return attach({.peers = {Peer()},
                   .host = HostIntent{key_, "path", confirm},
                   .claimant = {.owner = owner_, .hostname = "host"}},
                  path);
  }

  void close(Path& path) {
    if (!path.view) return;
    server_->worker().turn([&] { path.view->close([&path] { path.view.reset(); }); });
    server_->control().turn(
        [&] { path.attachment->close(false, [&path] { path.has_ended = true; }); });
    await([&] { return path.has_ended; });
    path.attachment.reset();
  }

  Write& send(Path& path, Stamp stamp) {
    Write& io = writes_.emplace_back();
    io.stamp = stamp;
    std::memcpy(io.contents.data(), &stamp, sizeof stamp);
    io.kind = IoKind::write;
    io.fua = path.flushes;
    io.offset = stamp.block * kBlockSize;
    io.length = kBlockSize;
    io.data = io.contents.data();
    io.done = [](Io& ended) { static_cast<Write&>(ended).has_ended = true; };
    server_->worker().turn([&] { path.view->submit(io); });
    return io;
  }

  int write(Path& path, Stamp stamp) {
    const Write& io = send(path, stamp);
    await([&] { return io.has_ended; });
    return io.error;
  }

  Stamp next_stamp() { return {++serial_, static_cast<std::uint16_t>(world_.below(kBlocks))}; }

  void write_as_host(Stamp stamp) {
    if (write(*path_, stamp) != 0) throw Abort{"the host has lost its claim"};
    known_[stamp.block] = stamp;
  }
  void write_as_host() { write_as_host(next_stamp()); }

  // The first copy of the write is with the disk, or arrives at any later time. It may also be the
  // first write on a path that the host has only tried.
  void fail_over() {
    Path* other = connect();
    if (other == nullptr) throw Abort{"the host was refused a second path"};
    Path& old = world_.one_in(2) ? *std::exchange(path_, other) : *other;
    const Stamp stamp = next_stamp();
    const bool is_late = world_.one_in(2);
    old.is_given_up = true;
    if (!is_late) send(old, stamp);
    write_as_host(stamp);
    write_as_host({++serial_, stamp.block});
    if (is_late) send(old, stamp);
    pass(1s);
    check("a write that was sent again has landed on a newer one");
    close(old);
  }

  // It forgets all that it knew, and an operator accepts it.
  void reboot_host() {
    server_->control().turn([this] { server_->volume().accept_hosts("", [](const Error*) {}); });
    pass(2 * kSimGrace);
    key_ = key_of(server_->volume());
    known_ = medium_->cached;
    path_ = connect();
    if (path_ == nullptr) throw Abort{"a host that was accepted is refused"};
  }

  void go_through_outage() {
    const bool has_lost_nothing = end_daemon();
    const bool is_harmless = change_disk() && has_lost_nothing;
    if (sabotage_ == Sabotage::memory_of_host) owner_ = world_.uuid();
    if (sabotage_ == Sabotage::key_of_host) key_ = key_of(server_->volume());
    pass(world_.up_to(2 * kSimGrace));
    path_ = connect();
    const Stamp stamp = next_stamp();
    if (path_ != nullptr && write(*path_, stamp) == 0) {
      known_[stamp.block] = stamp;
      ++returns_;
      return check("a host goes on with a disk that is not as it left it");
    }
    if (is_harmless && sabotage_ == Sabotage::none)
      world_.report("a host was refused although its disk is as it was");
    if (path_ != nullptr) close(*path_);
    reboot_host();
  }

  // These two return whether the host must be able to go on.
  bool end_daemon() {
    const bool has_rested = world_.one_in(2);
    if (has_rested) pass(5s);
    const bool is_orderly = world_.one_in(3);
    if (is_orderly) {
      close(*path_);
      const Answer stopped = server_->shut_down();
      await([&] { return stopped->has_value(); });
    }
    paths_.clear();
    server_.reset();
    const bool loses_cache = world_.one_in(2);
    if (loses_cache) lose_cache();
    start_daemon();
    return !loses_cache || is_orderly || has_rested;
  }

  bool change_disk() {
    if (!world_.one_in(3)) return true;
    if (world_.one_in(2)) {
      log::info("another disk takes its place");
      server_.reset();
      medium_ = medium_ == &media_.front() ? &media_.back() : &media_.front();
      start_daemon();
      return false;
    }
    log::info("another client writes");
    pass(2 * kSimGrace);
    Path* rival = attach({.peers = {Peer()}, .late_writer_name = "rival"},
                         paths_.emplace_back(Path{.flushes = true}));
    if (rival == nullptr || write(*rival, next_stamp()) != 0)
      throw Abort{"a claim was kept past its grace period"};
    close(*rival);
    return false;
  }

  void lose_cache() {
    log::info("the server loses power");
    ++hardware_.mounts;
    for (Medium& medium : media_) medium.lose_power(world_);
    if (sabotage_ != Sabotage::mark_of_unflushed_host) return;
    const std::string name = VolumeRecord::name_of(medium_->id);
    auto record = site_.volume_files->load(name);
    if (!record || !record->has("hosts")) return;
    record->set("host.0.unflushed", 0);
    site_.volume_files->save(name, *record);
  }

  World world_;
  Sabotage sabotage_;
  SimNetwork network_{world_};
  Hardware hardware_;
  std::array<Medium, 2> media_{Medium{.id = "disk"}, Medium{.id = "other"}};
  Medium* medium_ = media_.data();
  Site site_{world_};
  std::list<Write> writes_;
  std::optional<SimServer> server_;
  std::list<Path> paths_;
  Path* path_ = nullptr;
  Uuid owner_ = world_.uuid();
  DiskKey key_;
  Contents known_{};
  std::uint32_t serial_ = 0;
  std::uint64_t returns_ = 0;
};

}  // namespace

Outcome run_host_scenario(std::uint64_t seed, Sabotage sabotage) try {
  return HostScenario(seed, sabotage).run();
} catch (const Abort& abort) {
  return {.violation = abort.violation};
}

}  // namespace farblk::sim
