#include "daemon/targets/nvme/nvme_target.h"

#include "core/system.h"
#include "core/text.h"
#include "nvme/server.h"
#include "nvme/subsystem_name.h"

namespace farblk {
namespace {

nvme::ServerOptions nvme_options(const TargetSetup& setup) {
  const ServerOptions& common = setup.settings.sessions;
  return {.workers = setup.workers,
          .tls = common.tls,
          .max_connections = setup.settings.max_nvme_connections,
          .max_connections_per_address = common.max_sessions_per_address,
          .max_handshakes = common.max_handshakes,
          .handshake_time = common.handshake_timeout};
}

std::string nqn_of(const std::string& export_name, const DiskKey& key) {
  return nvme::SubsystemName{export_name, key.identity, key.rollbacks}.nqn();
}

nvme::Refusal refusal_of(const std::string& nqn, const Denial& denial) {
  using enum nvme::Refusal::Kind;
  return {denial.kind == Denial::Kind::unknown_export  ? not_allowed
          : denial.kind == Denial::Kind::cannot_resume ? for_good
                                                       : not_now,
          fmt::format("{}: {}", nqn, denial.reason)};
}

class AttachedNamespace final : public nvme::Namespace {
 public:
  AttachedNamespace(std::shared_ptr<Attachment> attachment, Peer peer)
      : attachment_(std::move(attachment)), peer_(std::move(peer)) {
    const std::string& name = attachment_->exported().name;
    const Terms& terms = attachment_->terms();
    description_ = {name, uuid_from(fmt::format("{}\n{}", terms.disk_id, name)),
                    terms.geometry.read_only};
  }

  const Description& description() const override { return description_; }

  std::shared_ptr<GatedDisk> open(EventLoop& loop) override {
    const auto hear = [](Attachment::News news, GatedDisk& view) {
      using enum Attachment::News;
      if (news != resized && news != throttled && view.on_withdrawn)
        std::exchange(view.on_withdrawn, {})();
    };
    return attachment_->open(loop, {[peer = peer_] { return std::vector{peer}; }, hear});
  }

  nvme::Health health() const override {
    const Export& exported = attachment_->exported();
    const Volume& volume = *exported.volume;
    return {.stats = exported.meter->since_start(),
            .has_problem = !volume.sync_error().empty() || !volume.problem({}).empty(),
            .is_short_of_room = volume.vitals.is_pool_nearly_full || volume.vitals.is_pool_full};
  }

  bool is_writer() const override { return attachment_->tenure().is_writer(); }
  bool is_preferred() const override { return attachment_->tenure().is_preferred(); }
  void close(bool host_leaves, std::function<void()> done) override {
    attachment_->close(host_leaves, std::move(done));
  }

 private:
  std::shared_ptr<Attachment> attachment_;
  Peer peer_;
  Description description_;
};

class NvmeTarget final : public Target, nvme::Subsystems {
 public:
  explicit NvmeTarget(const TargetSetup& setup)
      : attachments_(setup.attachments), server_(setup.control, *this, nvme_options(setup)) {}

  Listening listen(const Uri& uri, Fd socket) override {
    nvme::check_listener(uri);
    return {uri, server_.accept_from(std::move(socket), uri.scheme.ends_with("+tls"))};
  }

  void reload_tls(const TlsOptions& tls) override { server_.reload_tls(tls); }
  void stop(std::function<void()> done) override { server_.shutdown(std::move(done)); }

  std::string status() const override {
    return server_.is_listening()
               ? fmt::format("NVMe controllers: {}", server_.controllers().size())
               : "";
  }

  void list(tree::Directory& root) const override {
    root.directory("nvme-controllers", [this](tree::Directory& out) {
      for (const nvme::ControllerReport& one : server_.controllers()) {
        out.values(std::to_string(one.id),
                   {{"host", one.peer.nqn},
                    {"address", one.peer.address},
                    {"identity", one.peer.identity},
                    {"export", one.export_name},
                    {"queues", std::to_string(one.queues)},
                    {"path", one.is_preferred ? "optimized" : "non-optimized"},
                    {"access", one.is_writer   ? "writes"
                               : one.read_only ? "read-only"
                                               : "reads"}});
      }
    });
  }

  ExportLister export_lister() const override {
    if (!server_.is_listening()) return {};
    return [](tree::Directory& out, const std::string& name, const Export* exported) {
      if (exported != nullptr) out.value("nqn", nqn_of(name, key_of(*exported->volume)));
    };
  }

  std::function<void(MetricSheet&)> measure() const override {
    return [count = server_.controllers().size()](MetricSheet& sheet) {
      sheet.gauge("nvme_controllers", "Paths over which NVMe hosts have disks.", {}, count);
    };
  }

 private:
  // A host that connected to all snapshots would see each filesystem many times over, and might
  // mount the wrong one by its UUID.
  std::vector<std::string> discover(const Peer& peer) override {
    std::vector<std::string> nqns;
    for (const ExportSummary& one : attachments_.list({&peer, 1})) {
      if (!one.is_snapshot) nqns.push_back(nqn_of(one.name, one.key));
    }
    return nqns;
  }

  std::optional<nvme::SubsystemName> name_in(const Request& request) const {
    auto name = nvme::SubsystemName::parse(request.nqn);
    if (!name || !name->export_name.empty()) return name;
    for (const ExportSummary& one : attachments_.list({&request.peer, 1})) {
      name->export_name = one.name;
      if (name->nqn() == request.nqn) return name;
    }
    return std::nullopt;
  }

  void connect(const Request& request, Connected connected) override {
    const auto name = name_in(request);
    if (!name) {
      return connected(
          nullptr, refusal_of(request.nqn,
                              {Denial::Kind::unknown_export,
                               "there is no such subsystem; 'farblk export list' shows the NQNs"}));
    }
    const Peer& peer = request.peer;
    // To a host, two exports of one disk are two devices, and so two writers.
    const Uuid owner =
        uuid_from(fmt::format("{}\n{}\n{}", peer.nqn, to_hex(request.host_id), name->export_name));
    attachments_.attach(
        name->export_name,
        {.peers = {peer},
         .host = HostIntent{{name->identity, name->rollbacks}, request.path, request.confirm_path},
         .claimant =
             {.owner = owner, .hostname = peer.nqn, .address = peer.address, .session = "nvme"}},
        [peer, nqn = request.nqn, connected = std::move(connected)](
            const std::shared_ptr<Attachment>& attachment, const Denial& denial) {
          if (!attachment) return connected(nullptr, refusal_of(nqn, denial));
          connected(std::make_shared<AttachedNamespace>(attachment, peer), {});
        });
  }

  Attachments& attachments_;
  nvme::Server server_;
};

}  // namespace

std::unique_ptr<Target> make_nvme_target(const TargetSetup& setup) {
  return std::make_unique<NvmeTarget>(setup);
}

}  // namespace farblk
