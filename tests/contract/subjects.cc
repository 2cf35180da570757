#include "tests/contract/subjects.h"

#include <filesystem>

#include "block/filters/change_marker.h"
#include "client/remote/remote_volume.h"
#include "core/loop/worker.h"
#include "daemon/exports/export.h"
#include "storage/local/local_storage.h"
#include "storage/nbd/upstream_storage.h"
#include "tests/e2e/process.h"

namespace farblk::contract {
namespace {

using e2e::Words;
constexpr std::chrono::seconds kStartLimit{60};

std::string environment_or(const char* name, const std::string& otherwise) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : otherwise;
}

// Storage as the daemon hands it out.
class ExportSubject : public Subject {
 public:
  ExportSubject(const Setting& setting, const std::shared_ptr<ManagedStorage>& storage,
                std::uint32_t sector_size = 0)
      : export_{.volume = std::make_shared<Volume>(
                    setting.loop, std::make_shared<StateDirectory>(setting.folder), storage,
                    StoredVolume{storage->id()}, Duration::zero(), sector_size, nullptr)},
        disk_(export_.open(setting.loop, false)) {}
  Disk& disk() override { return *disk_; }
  const Export& exported() const { return export_; }

 private:
  Export export_;
  std::unique_ptr<Disk> disk_;
};

template <bool kDirect>
std::unique_ptr<Subject> make_local(const Setting& setting) {
  const StorageOptions options{.read_only = setting.read_only, .direct = kDirect};
  return std::make_unique<ExportSubject>(
      setting, std::make_shared<LocalStorage>(PinnedFile::at(setting.image), options));
}

// Tight enough that requests queue up, and with every trim ignored.
std::unique_ptr<Subject> make_limited(const Setting& setting) {
  auto subject = std::make_unique<ExportSubject>(
      setting, std::make_shared<LocalStorage>(PinnedFile::at(setting.image),
                                              StorageOptions{.read_only = setting.read_only}));
  subject->exported().throttle->set({.requests_per_second = 20'000, .burst = {}});
  *subject->exported().no_trim = true;
  return subject;
}

// It is made for snapshots, and keeps the extents that it has found. So each request gets a new
// one.
class ComparedSubject final : public Subject, private Disk {
 public:
  explicit ComparedSubject(const Setting& setting)
      : loop_(setting.loop), local_(make_local<false>(setting)) {}
  Disk& disk() override { return *this; }

 private:
  Geometry geometry() const override { return local_->disk().geometry(); }
  void submit(Io& io) override {
    const Comparison first_half = [](ByteRange within) {
      return std::vector<ByteRange>{{within.offset, within.length / 2}};
    };
    if (markers_.empty() || io.kind == IoKind::extents)
      markers_.emplace_back(loop_, std::shared_ptr<Disk>(local_, &local_->disk()),
                            std::vector{first_half});
    markers_.back().submit(io);
  }

  EventLoop& loop_;
  std::shared_ptr<Subject> local_;
  std::deque<ChangeMarker> markers_;
};

std::unique_ptr<Subject> make_compared(const Setting& setting) {
  return std::make_unique<ComparedSubject>(setting);
}

class UpstreamSubject : public Subject {
 public:
  UpstreamSubject(const Setting& setting, const Words& options, bool on_another_loop,
                  std::uint32_t sector_size = 0)
      : server_(command(setting, options), setting.folder + "/nbdkit") {
    const auto is_ready = [&] { return std::filesystem::exists(setting.folder + "/pid"); };
    if (!setting.loop.run_until(is_ready, kStartLimit)) {
      throw std::runtime_error(server_.transcript());
    }
    EventLoop& home = on_another_loop ? worker_.loop() : setting.loop;
    const std::string uri = "nbd+unix:///?socket=" + setting.folder + "/socket";
    const auto storage = find_upstream(uri)->open({.outage_limit = kStartLimit});
    storage->start(home);
    export_.emplace(setting, storage, sector_size);
  }
  Disk& disk() override { return export_->disk(); }

 private:
  static Words command(const Setting& setting, const Words& options) {
    Words words{"nbdkit", "-f", "-U", setting.folder + "/socket", "-P", setting.folder + "/pid"};
    if (setting.read_only) words.emplace_back("-r");
    words.insert(words.end(), {"file", setting.image});
    words.insert(words.end(), options.begin(), options.end());
    return words;
  }

  e2e::Process server_;
  Worker worker_{"upstream"};
  std::optional<ExportSubject> export_;
};

std::unique_ptr<Subject> make_upstream(const Setting& setting) {
  return std::make_unique<UpstreamSubject>(setting, Words{}, false);
}

// It has small requests only, and no zeroing or extents.
std::unique_ptr<Subject> make_limited_upstream(const Setting& setting) {
  const Words limits{
      "--filter=blocksize-policy",   "--filter=nozero",          "--no-sr",
      "blocksize-minimum=512",       "blocksize-preferred=4096", "blocksize-maximum=256K",
      "blocksize-error-policy=error"};
  return std::make_unique<UpstreamSubject>(setting, limits, true);
}

// Its server fails every request that is not in blocks of 4 KiB.
std::unique_ptr<Subject> make_small_sectors(const Setting& setting) {
  const Words limits{"--filter=blocksize-policy", "blocksize-minimum=4096",
                     "blocksize-preferred=4096", "blocksize-error-policy=error"};
  return std::make_unique<UpstreamSubject>(setting, limits, false, 512);
}

class RemoteSubject : public Subject {
 public:
  RemoteSubject(const Setting& setting, const std::string& export_options, std::size_t queues = 1,
                std::size_t replay_memory = 0)
      : daemon_(command(setting, export_options), setting.folder + "/farblkd"),
        volume_(setting.loop,
                {.name = "contract",
                 .export_name = "disk",
                 .mode = setting.read_only ? AccessMode::read_only : AccessMode::read_write,
                 .session = {.paths = {daemon_.first_line()}},
                 .queues = queues,
                 .replay = {replay_memory, {}},
                 .evidence = Evidence::for_new_run(std::nullopt, setting.loop.random_uuid())}),
        view_(volume_.open(setting.loop)) {
    const auto is_open = [this] { return volume_.is_reachable(); };
    if (!setting.loop.run_until(is_open, kStartLimit)) {
      throw std::runtime_error(daemon_.transcript());
    }
  }
  Disk& disk() override { return *view_; }
  FirstQueue& first_queue() { return volume_.first_queue(); }
  std::string uri() { return daemon_.first_line(); }

 private:
  static Words command(const Setting& setting, const std::string& export_options) {
    const auto beside = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../bin";
    return {environment_or("FARBLK_BIN", beside) + "/farblkd",
            "--listen=" + environment_or("FARBLK_TEST_LISTEN", "tcp://127.0.0.1:0"),
            "--export=disk=" + setting.image + ",allow=local" + export_options,
            "--control=" + setting.folder + "/control", "--state-dir=" + setting.folder + "/state"};
  }

  e2e::Process daemon_;
  RemoteVolume volume_;
  std::unique_ptr<Disk> view_;
};

std::unique_ptr<Subject> make_remote(const Setting& setting) {
  return std::make_unique<RemoteSubject>(setting, "");
}

std::unique_ptr<Subject> make_remote_direct(const Setting& setting) {
  return std::make_unique<RemoteSubject>(setting, ",direct");
}

std::unique_ptr<Subject> make_remote_sync(const Setting& setting) {
  return std::make_unique<RemoteSubject>(setting, ",sync");
}

// Its log is so small that it fills, is flushed and overflows.
std::unique_ptr<Subject> make_replay(const Setting& setting) {
  return std::make_unique<RemoteSubject>(setting, "", 1, 256 << 10);
}

class FurtherQueueSubject : public Subject {
 public:
  FurtherQueueSubject(const Setting& setting, bool joins)
      : first_(setting, "", 2),
        client_(setting.loop, {.paths = {first_.uri()}}, [](const PathEvent&) {}),
        disk_(client_, first_.first_queue(), 1) {
    if (!joins) client_.session().close();
    if (!setting.loop.run_until([&] { return disk_.is_joined() == joins; }, kStartLimit))
      throw std::runtime_error("the queue has not joined");
  }
  Disk& disk() override { return disk_; }

 private:
  RemoteSubject first_;
  BlockClient client_;
  FurtherQueue disk_;
};

template <bool kJoins>
std::unique_ptr<Subject> make_further_queue(const Setting& setting) {
  return std::make_unique<FurtherQueueSubject>(setting, kJoins);
}

}  // namespace

std::vector<SubjectKind> subject_kinds() {
  if (!environment_or("FARBLK_TEST_CEPH", "").empty()) return {{"rbd", make_rbd}};
  return {{"local", make_local<false>},
          {"tmpfs", make_local<false>, true},
          {"direct", make_local<true>},
          {.name = "limited", .make = make_limited, .frees_space = false},
          {"compared", make_compared},
          {"upstream", make_upstream, false, false},
          {"limited_upstream", make_limited_upstream, false, false, false},
          {"small_sectors", make_small_sectors, false, false},
          {"remote", make_remote, true},
          {"remote_direct", make_remote_direct},
          {"remote_sync", make_remote_sync, true},
          {"further_queue", make_further_queue<true>, true},
          {"replay", make_replay, true},
          {"detour", make_further_queue<false>, true}};
}

}  // namespace farblk::contract
