#include "daemon/targets/nbd/nbd_target.h"

#include <set>

#include "core/log.h"
#include "nbd/server.h"
#include "nbd/sole_writer.h"

namespace farblk {
namespace {

nbd::ServerOptions nbd_options(const TargetSetup& setup) {
  const ServerOptions& common = setup.settings.sessions;
  return {.workers = setup.workers,
          .tls = common.tls,
          .max_connections = setup.settings.max_nbd_connections,
          .max_connections_per_address = common.max_sessions_per_address,
          .max_handshakes = common.max_handshakes,
          .handshake_time = common.handshake_timeout,
          .outage_limit = setup.settings.outage_limit};
}

Offer offer_of(const std::shared_ptr<Attachment>& attachment, const Peer& peer) {
  const Export& exported = attachment->exported();
  const auto hear = [address = peer.address, name = exported.name](Attachment::News news,
                                                                   GatedDisk& view) {
    if (news != Attachment::News::withdrawn || !view.on_withdrawn) return;
    log::info("dropping the NBD client at {}: export '{}' is no longer offered to it", address,
              name);
    std::exchange(view.on_withdrawn, {})();
  };
  std::vector<std::string> baselines;
  for (const Attachment::Baseline& baseline : attachment->baselines()) {
    if (baseline.disk_id != attachment->terms().disk_id) baselines.push_back(baseline.name);
  }
  return {.name = exported.name,
          .geometry = attachment->terms().geometry,
          .gate = &exported.volume->stack().gate(),
          .open =
              [attachment, peer, hear](EventLoop& loop) {
                return attachment->open(loop, {[peer] { return std::vector{peer}; }, hear});
              },
          .keep = [attachment] { return attachment->keep(); },
          .can_be_fenced = attachment->terms().can_be_fenced,
          .baselines = std::move(baselines),
          .compare_with = std::bind_front(&Attachment::compare_with, attachment)};
}

Intent intent_of_nbd_client(const Peer& peer) {
  return {.peers = {peer},
          .late_writer_name = nbd::writer_name(peer),
          .claimant = {.hostname = "NBD client", .address = peer.address, .session = "nbd"}};
}

class NbdTarget final : public Target, Catalog {
 public:
  explicit NbdTarget(const TargetSetup& setup)
      : attachments_(setup.attachments), server_(setup.control, *this, nbd_options(setup)) {}

  Listening listen(const Uri& uri, Fd socket) override {
    nbd::check_listener(uri);
    return {uri, server_.accept_from(std::move(socket), uri.scheme.starts_with("nbds"))};
  }

  void take_up(systemd::FdStore& store) override {
    server_.take_up(store, std::bind_front(&NbdTarget::readmit, this));
  }

  // With several exports, none is the default.
  std::vector<Uri> uris_to_use(const Uri& listener,
                               std::span<const std::string> exports) const override {
    if (exports.size() < 2) return {listener};
    std::vector<Uri> uris;
    for (const std::string& name : exports) uris.emplace_back(listener).path = name;
    return uris;
  }

  void reload_tls(const TlsOptions& tls) override { server_.reload_tls(tls); }
  void hand_over() override { server_.hand_over(); }
  void stop(std::function<void()> done) override { server_.shutdown(std::move(done)); }

  std::string status() const override {
    return fmt::format("NBD clients: {}", server_.client_count());
  }

  void list(tree::Directory& root) const override {
    root.directory("nbd-clients", [this](tree::Directory& out) {
      for (const auto& [id, client] : server_.clients())
        out.values(std::to_string(id), attributes_of(client));
    });
  }

  ExportLister export_lister() const override {
    std::multiset<std::string> opened;
    for (const auto& [id, client] : server_.clients()) opened.insert(client.export_name);
    return
        [opened = std::move(opened)](tree::Directory& out, const std::string& name, const Export*) {
          out.value("nbd_clients", opened.count(name));
        };
  }

  std::function<void(MetricSheet&)> measure() const override {
    return [count = server_.client_count()](MetricSheet& sheet) {
      sheet.gauge("nbd_clients", "Connections on the NBD listeners.", {}, count);
    };
  }

 private:
  std::vector<std::string> list(const Peer& peer) override {
    std::vector<std::string> names;
    for (ExportSummary& one : attachments_.list({&peer, 1})) names.push_back(std::move(one.name));
    return names;
  }

  // NBD has no way to say "try again later", so all denials look alike. The log has the reason.
  void find(const std::string& name, const Peer& peer, Found found) override {
    const std::string wanted = name.empty() ? attachments_.default_name({&peer, 1}) : name;
    if (wanted.empty()) return found(std::nullopt);
    attachments_.attach(
        wanted, intent_of_nbd_client(peer),
        [peer, found = std::move(found)](const std::shared_ptr<Attachment>& attachment,
                                         const Denial&) {
          found(attachment ? std::optional(offer_of(attachment, peer)) : std::nullopt);
        });
  }

  void readmit(const std::string& name, const Peer& peer, const Keepsake& keepsake,
               const std::function<void(nbd::Readmission)>& answer) {
    Intent intent = intent_of_nbd_client(peer);
    intent.resume_from(keepsake);
    attachments_.attach(
        name, std::move(intent),
        [peer, answer](const std::shared_ptr<Attachment>& attachment, const Denial& denial) {
          if (attachment) return answer({offer_of(attachment, peer)});
          answer({.why_not = denial.reason,
                  .may_pass = denial.kind == Denial::Kind::unavailable ||
                              denial.kind == Denial::Kind::try_again});
        });
  }

  Attachments& attachments_;
  nbd::Server server_;
};

}  // namespace

std::unique_ptr<Target> make_nbd_target(const TargetSetup& setup) {
  return std::make_unique<NbdTarget>(setup);
}

}  // namespace farblk
