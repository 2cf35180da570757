// One run of a daemon: the real transport, block service, claims and sync queue on three threads.
#pragma once

#include "daemon/targets/rnbd/block_service.h"
#include "daemon/volume/standstill.h"
#include "tests/sim/medium.h"
#include "tests/sim/network.h"

namespace farblk::sim {

inline constexpr Duration kSimGrace = 1500ms;

// It offers one disk as "disk" and, shared, as "alias".
class SimServer final : ExportCatalog {
 public:
  struct Options {
    std::uint32_t queue_depth = 0;
    bool claims_by_name = false, sync = false;
    std::string host = "server";
  };

  SimServer(World& world, SimNetwork& network, const std::shared_ptr<MemoryFiles>& store,
            const std::shared_ptr<Storage>& storage, const Options& options)
      : control_(world),
        first_worker_(world),
        second_worker_(world),
        offer_(std::make_shared<Export>(
            Export{.name = "disk", .sync = options.sync, .volume = open_volume(store, storage)})),
        alias_(std::make_shared<Export>(Export{
            .name = "alias",
            .shared = true,
            .volume = options.claims_by_name ? open_volume(std::make_shared<MemoryFiles>(), storage)
                                             : offer_->volume})),
        service_(control_, *this),
        server_(control_, {.limits = {options.queue_depth, 4096},
                           .path_timeout = 3s,
                           .workers = {&first_worker_, &second_worker_},
                           .network = &network}),
        listener_(server_.listen("tcp://" + options.host)) {
    offer_->outage_limit = alias_->outage_limit = 600s;
    server_.register_service(std::string(kBlockService), service_);
  }

  ~SimServer() {
    for (const auto& offer : {offer_, alias_}) offer->volume->claims().drop_waiters();
    if (Gateway* gateway = volume().gateway()) gateway->drop_waiters();
  }

  Volume& volume() { return *offer_->volume; }
  const std::shared_ptr<Export>& offer() const { return offer_; }
  SimLoop& control() { return control_; }
  SimLoop& worker() { return first_worker_; }
  Standstills& standstills() { return standstills_; }

  // As when a reload takes the exports away, and a later one brings them back.
  void withdraw_exports(Duration time) {
    missing_until_ = control_.now() + time;
    on_sessions(BlockService::recheck_access);
  }

  // As on SIGTERM: drain, flush, and record that nothing is unflushed.
  void shut_down() {
    server_.unregister_service(std::string(kBlockService), [this] {
      last_view_ = volume().open(control_);
      last_flush_.server = this;
      last_flush_.kind = IoKind::flush;
      last_flush_.done = [](Io& io) {
        SimServer& self = *static_cast<LastFlush&>(io).server;
        if (io.error == 0) self.volume().claims().mark_clean();
        self.volume().claims().store([&self](const Error*) { self.has_shut_down = true; });
      };
      last_view_->submit(last_flush_);
    });
  }
  bool has_shut_down = false;

 private:
  struct LastFlush : Io {
    SimServer* server = nullptr;
  };

  void on_sessions(void (*act)(const Session&)) {
    for (const Session& session : service_.sessions())
      session.loop().post([session, act] { act(session); });
  }

  std::shared_ptr<Volume> open_volume(const std::shared_ptr<MemoryFiles>& store,
                                      const std::shared_ptr<Storage>& storage) {
    return std::make_shared<Volume>(
        control_, store, storage, VolumeRecords::load(*store, VolumeRecords::Names(*storage)),
        kSimGrace, kBlockSize, [this] { on_sessions(BlockService::end_if_cut_off); });
  }

  void find(const std::string& name, const Peer& /*peer*/, const std::string& /*session_name*/,
            Found found) override {
    found(name == alias_->name ? alias_ : offer_, nullptr);
  }
  std::vector<std::shared_ptr<const Export>> list(const Peer& /*peer*/) override {
    return {offer_};
  }
  bool allows(const Export& /*offer*/, const Peer& /*peer*/) override {
    return control_.now() >= missing_until_;
  }

  SimLoop control_, first_worker_, second_worker_;
  TimePoint missing_until_;
  std::shared_ptr<Export> offer_, alias_;
  Standstills standstills_{control_};
  LastFlush last_flush_;
  std::unique_ptr<Disk> last_view_;
  BlockService service_;
  Server server_;
  Listener listener_;
};

}  // namespace farblk::sim
