#include "storage/nbd/upstream_storage.h"

#include <climits>
#include <cstdlib>

#include "core/log.h"
#include "core/loop/worker.h"
#include "core/net/uri.h"
#include "core/pool.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/nbd/upstream_link.h"

namespace farblk {
namespace {

class UpstreamDisk final : public Disk {
 public:
  UpstreamDisk(EventLoop& loop, UpstreamLink& link) : loop_(loop), link_(link) {}

  Geometry geometry() const override { return link_.geometry(); }

  void submit(Io& io) override {
    Forwarded& request = requests_.take(*this);
    request.io = &io;
    if (is_at_home()) return link_.submit(request);
    link_.loop().post([this, &request] { link_.submit(request); });
  }

 private:
  struct Forwarded final : UpstreamLink::Request {
    explicit Forwarded(UpstreamDisk& owner) : disk(owner) {}

    void finish(int error) override {
      if (disk.is_at_home()) return hand_back(error);
      disk.loop_.post([this, error] { hand_back(error); });
    }
    void hand_back(int error) {
      disk.requests_.give_back(*this);
      io->finish(error);
    }

    UpstreamDisk& disk;
  };

  bool is_at_home() const { return &loop_ == &link_.loop(); }

  EventLoop& loop_;
  UpstreamLink& link_;
  Pool<Forwarded> requests_;
};

class UpstreamStorage final : public ManagedStorage {
 public:
  UpstreamStorage(std::string uri, std::shared_ptr<UpstreamConnection> connection, std::string id,
                  Duration outage_limit)
      : uri_(std::move(uri)),
        first_connection_(std::move(connection)),
        id_(std::move(id)),
        cache_id_(to_hex(random_uuid())),
        outage_limit_(outage_limit) {}
  ~UpstreamStorage() override { stop(); }

  void stop() override {
    if (!link_) return;
    EventLoop& home = link_->loop();
    home.post([last_reference = std::move(link_)] {});
  }

  void start(EventLoop& home) override {
    link_ = std::make_shared<UpstreamLink>(SystemLoop::of(home), uri_, std::move(first_connection_),
                                           outage_limit_);
    home.post([started = link_] { started->start(); });
  }

  const std::string& id() const override { return id_; }
  // Nobody knows what became of the server's cache while no daemon was connected.
  std::string cache_id() const override { return cache_id_; }
  bool can_be_fenced() const override { return false; }
  Geometry geometry() const override { return link_->geometry(); }
  std::unique_ptr<Disk> open(EventLoop& loop) override {
    return std::make_unique<UpstreamDisk>(loop, *link_);
  }

  void refresh_size() override {}  // NBD tells the size only when connecting.
  void grow(std::uint64_t /*size*/, bool /*stays_thick*/) override {
    throw Error(EOPNOTSUPP, "cannot resize an NBD upstream", "the protocol has no way to",
                "grow its disk and restart its server");
  }
  void make_writable() override {}
  std::string fault() const override { return link_->fault(); }
  std::string problem(const std::vector<LoopDevice>& /*loops*/) const override {
    return link_->is_connected() ? ""
                                 : "the connection to its NBD server is lost; start that again";
  }
  void clear_fault() override {
    run_on(link_->loop(), [this] { link_->clear_fault(); });
  }

 private:
  std::string uri_;
  std::shared_ptr<UpstreamConnection> first_connection_;  // Until start().
  std::string id_, cache_id_;
  Duration outage_limit_;
  std::shared_ptr<UpstreamLink> link_;
};

// All that a dry run needs of an upstream is its id.
class StandIn final : public ManagedStorage {
 public:
  explicit StandIn(std::string id) : id_(std::move(id)) {}

  const std::string& id() const override { return id_; }
  std::string cache_id() const override { return {}; }
  Geometry geometry() const override { return {}; }
  std::unique_ptr<Disk> open(EventLoop& /*loop*/) override { return nullptr; }
  void refresh_size() override {}
  void grow(std::uint64_t /*size*/, bool /*stays_thick*/) override {}
  void make_writable() override {}

 private:
  std::string id_;
};

void warn_about_upstream(const std::string& uri, const UpstreamConnection& connection) {
  const Geometry& geometry = connection.geometry();
  if (!geometry.read_only && nbd_can_flush(connection.handle()) != 1) {
    log::warning("{} cannot flush, so writes are only as durable as its answers", uri);
  }
  if (const std::uint64_t rest = geometry.size % geometry.block_size; rest != 0) {
    log::warning("{} serves whole blocks of {} bytes, so its last {} bytes cannot be reached", uri,
                 geometry.block_size, rest);
  }
}

// Equal for all spellings of one address.
std::string upstream_key(const std::string& uri) {
  Uri address = Uri::parse(uri);
  std::string socket = address.value("socket");
  address.user.clear();
  address.query.clear();
  std::array<char, PATH_MAX> resolved{};
  if (realpath(socket.c_str(), resolved.data()) != nullptr) socket = resolved.data();
  if (address.is_unix()) address.query["socket"] = socket;
  address.scheme = address.is_unix() ? "nbd+unix" : "nbd";
  return address.to_string();
}

class UpstreamSource final : public Source {
 public:
  explicit UpstreamSource(const std::string& uri) : uri_(uri), key_(upstream_key(uri)) {}

  std::string key() const override { return key_; }
  std::string location() const override { return uri_; }
  void probe() const override { UpstreamConnection::probe(uri_); }

  std::shared_ptr<ManagedStorage> open(const StorageOptions& options) const override {
    std::string id = options.id.empty() ? fit_disk_id(key_) : options.id;
    if (options.is_dry_run) return std::make_shared<StandIn>(std::move(id));
    auto connection = std::make_shared<UpstreamConnection>(uri_);
    warn_about_upstream(uri_, *connection);
    return std::make_shared<UpstreamStorage>(uri_, std::move(connection), std::move(id),
                                             options.outage_limit);
  }

 private:
  std::string uri_, key_;
};

}  // namespace

bool is_upstream_address(const std::string& uri) { return Uri::parse(uri).is_nbd(); }

std::shared_ptr<Source> find_upstream(const std::string& uri) {
  return std::make_shared<UpstreamSource>(uri);
}

}  // namespace farblk
