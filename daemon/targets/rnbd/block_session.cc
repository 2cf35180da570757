#include "daemon/targets/rnbd/block_session.h"

#include <algorithm>

#include "core/log.h"
#include "daemon/targets/rnbd/rnbd_translation.h"

namespace farblk {
namespace {

constexpr std::size_t kMaxDevicesPerSession = 1024;

}  // namespace

BlockSession::BlockSession(Session session, EventLoop& control, Attachments& attachments,
                           QueueGroups& groups)
    : session_(std::move(session)),
      loop_(EventLoop::of(session_.loop())),
      control_(control),
      attachments_(attachments),
      groups_(groups) {
  session_.on_path_closed([this] { cancel_abandoned(); });
}

int BlockSession::handle(Request request, bool is_write) {
  const auto header = wire_load<rnbd::Header>(request.header());
  if (!header) return EINVAL;
  if (header->type == rnbd::kIo) return start_io(request, is_write);

  const auto message = wire_load<rnbd::NumberMessage>(request.header());
  const bool is_close = header->type == rnbd::kClose || header->type == rnbd::kCloseKeepingClaim;
  if (!message || is_write != is_close) return EINVAL;
  if (is_close) return close(request, message->number, header->type == rnbd::kClose);
  if (const auto* dialect = ClientDialect::of_open(header->type)) return open(request, *dialect);
  switch (header->type) {
    case rnbd::kSessionInfo: {
      auto info = wire_load<rnbd::SessionInfo>(request.header());
      if (!info) return EINVAL;
      info = {.header = {rnbd::kSessionInfoReply},
              .version = std::min(info->version, rnbd::kVersion)};
      answer_with(request, wire_bytes(*info));
      return 0;
    }
    case rnbd::kJoin:
      return join(request);
    case rnbd::kList:
      return list(request, message->number);
    case rnbd::kQuerySize:
      return query_size(request, message->number);
    default:
      return EINVAL;
  }
}

BlockSession::Device* BlockSession::find_open(std::uint32_t id) {
  const auto found = devices_.find(id);
  return found == devices_.end() || found->second.closing ? nullptr : &found->second;
}

// I/O.

int BlockSession::start_io(Request request, bool is_write) {
  const auto message = rnbd::parse_io(request.header());
  if (!message) return EINVAL;
  Device* device = find_open(message->device);
  if (device == nullptr) return ENOTCONN;

  Transfer& transfer = transfers_.take();
  Geometry geometry = device->disk->geometry();
  geometry.read_only = device->opened.mode == AccessMode::read_only;
  int error = translate_io(*message, is_write, request.data(), session_.peer().is_farblk, transfer);
  if (error == 0) error = validate(transfer, geometry);
  if (error != 0) {
    transfers_.give_back(transfer);
    return error;
  }
  if (transfer.kind == IoKind::extents) {
    transfer.extent_room.resize(kMaxExtentsPerReply);
    transfer.extents = transfer.extent_room;
  }
  if ((message->operation & rnbd::kPreflush) != 0 && transfer.kind != IoKind::flush) {
    transfer.kind_after_flush = std::exchange(transfer.kind, IoKind::flush);
  }
  transfer.mapped = !is_write && request.prefers_mapped() ? &transfer.in_file : nullptr;
  transfer.session = this;
  transfer.device = device;
  transfer.request = request;
  transfer.done = [](Io& io) {
    auto& finished = static_cast<Transfer&>(io);
    finished.session->finish_io(finished);
  };
  device->disk->submit(transfer);
  return 0;
}

void BlockSession::finish_io(Transfer& transfer) {
  Device& device = *transfer.device;
  if (const auto next = std::exchange(transfer.kind_after_flush, {}); next && transfer.error == 0) {
    if (transfer.request.is_abandoned()) return transfer.finish(ECANCELED);
    transfer.kind = *next;
    device.disk->submit(transfer);
    return;
  }
  Attachment& attachment = *device.opened.attachment;
  if (transfer.kind == IoKind::flush && transfer.error == 0) attachment.on_flushed();
  if (transfer.kind == IoKind::extents && transfer.error == 0) {
    answer_with(transfer.request, encode_extents(transfer.extents));
  } else if (transfer.in_file.keeper) {
    resp_mapped(transfer.request, std::move(transfer.in_file));
  } else if (transfer.error == kNotServedHere && attachment.terms().has_other_servers) {
    attachment.withdraw();
    resp_rdma(transfer.request, ENOTCONN);
  } else if (device.closing && transfer.error == ECANCELED) {
    resp_rdma(transfer.request, ENOTCONN);  // The gate has refused it, so it never ran.
  } else {
    resp_rdma(transfer.request, status_of_disk_error(transfer.error));
  }
  transfers_.give_back(transfer);
}

// The fence of a path holds up the requests of all the session's exports, so it must not wait for
// one export's limit or freeze.
void BlockSession::cancel_abandoned() {
  for (const auto& [id, device] : devices_) device.disk->cancel_unstarted(is_abandoned);
}

bool BlockSession::is_abandoned(const Io& io) {
  return static_cast<const Transfer&>(io).request.is_abandoned();
}

// Opening.

bool BlockSession::is_full() const {
  return devices_.size() + opens_in_progress_ >= kMaxDevicesPerSession;
}

int BlockSession::open(Request request, const ClientDialect& dialect) {
  auto attempt = dialect.read_open(session_, request);
  if (!attempt || attempt->request.mode > AccessMode::migration) return EINVAL;
  const OpenRequest& wanted = attempt->request;
  for (const auto& [id, device] : devices_) {
    if (device.closing || device.has_joined || device.owner != wanted.owner ||
        device.run != wanted.run || device.opened.requested_name != wanted.name) {
      continue;
    }
    if (wanted.round < device.round) return EAGAIN;  // It was overtaken, and nobody awaits it.
    if (wanted.round == device.round && !device.opened.attachment->ending()) {
      // A repeat, after a failover or a kernel's reconnect.
      answer_open(request, dialect, device);
      return 0;
    }
    start_closing(id);
  }
  if (is_full()) return EMFILE;

  ++opens_in_progress_;
  Intent& intent = attempt->intent;
  intent.peers = peers();
  intent.session_name = intent.claimant.session = session_.name();
  intent.asks_again = session_.peer().is_farblk;
  intent.claimant.hostname = intent.peers.front().hostname;
  intent.claimant.address = intent.peers.front().address;
  control_.post(
      [&attachments = attachments_, name = wanted.name, intent,
       finish = lifeline_.guard_on(loop_, std::bind_front(&BlockSession::finish_open, this, request,
                                                          std::cref(dialect), wanted))] {
        attachments.attach(name, intent, finish);
      });
  return 0;
}

void BlockSession::finish_open(Request request, const ClientDialect& dialect,
                               const OpenRequest& wanted,
                               const std::shared_ptr<Attachment>& attachment, Denial denial) {
  --opens_in_progress_;
  try {
    if (attachment) {
      const bool read_only = attachment->terms().geometry.read_only;
      const auto& baselines = attachment->baselines();
      const auto baseline =
          std::ranges::find(baselines, wanted.baseline_id, &Attachment::Baseline::disk_id);
      if (baseline != baselines.end()) attachment->compare_with({&baseline->name, 1});
      const Device& device = add_device(
          {.opened = {attachment, wanted.name, read_only ? AccessMode::read_only : wanted.mode},
           .owner = wanted.owner,
           .run = wanted.run,
           .round = wanted.round,
           .group = wanted.round != 0 ? loop_.random_uuid() : Uuid(),
           .has_baseline = baseline != baselines.end()});
      if (wanted.round != 0) groups_.add(device.group, device.opened);
      last_refusal_.clear();
      log::info("session {}: opened export {} for {}", session_.name(), wanted.name,
                read_only ? "reading" : "writing");
      return answer_open(request, dialect, device);
    }
  } catch (const Error& error) {
    denial = {Denial::Kind::try_again, error.what()};
  }
  // A mapping whose export is missing asks again every second.
  if (const std::string refusal = wanted.name + denial.reason;
      std::exchange(last_refusal_, refusal) != refusal)
    log::warning("session {}: cannot open export {}: {}", session_.name(), wanted.name,
                 denial.reason);
  dialect.answer_open(session_, request, wanted.name, open_reply_for(denial));
}

int BlockSession::join(Request request) {
  const auto wanted = decode<JoinRequest>(request.header());
  if (!wanted || request.data().size() != kExtensionReplySize) return EINVAL;
  const auto opened = groups_.find(wanted->group);
  if (!opened || opened->attachment->ending()) return ENOTCONN;
  const ClientDialect& dialect = *ClientDialect::of_open(rnbd::kOpenWithEvidence);
  for (const auto& [id, device] : devices_) {
    if (!device.has_joined || device.group != wanted->group) continue;
    if (device.closing) return ENOTCONN;
    answer_open(request, dialect, device);  // A repeat, after a failover.
    return 0;
  }
  if (is_full()) return EMFILE;
  try {
    answer_open(request, dialect,
                add_device({.opened = *opened, .group = wanted->group, .has_joined = true}));
  } catch (const Error& error) {
    return error.code();
  }
  log::info("session {}: joined export {}", session_.name(), opened->requested_name);
  return 0;
}

const BlockSession::Device& BlockSession::add_device(Device device) {
  if (!session_.is_open()) throw Error(ENOENT, "cannot open it", "the session has ended");
  const std::uint32_t id = device.id = next_device_++;
  device.disk = device.opened.attachment->open(
      loop_, {.peers = [this] { return peers(); },
              .hear = [this, id](Attachment::News news, GatedDisk&) { hear(id, news); }});
  device.disk->is_abandoned = is_abandoned;
  return devices_[id] = std::move(device);
}

void BlockSession::answer_open(Request request, const ClientDialect& dialect,
                               const Device& device) {
  OpenReply reply = open_reply_for(device.opened.attachment->terms());
  reply.device = device.id;
  reply.group = device.group;
  reply.has_baseline = device.has_baseline;
  reply.geometry.size = device.disk->geometry().size;
  dialect.answer_open(session_, request, device.opened.requested_name, reply);
}

// Its answer also tells a client why its device has been closed.
int BlockSession::query_size(Request request, std::uint32_t id) {
  const Device* device = find_open(id);
  // Another queue may have had the news first.
  if (const auto ending = device != nullptr ? device->opened.attachment->ending() : std::nullopt)
    hear(id, *ending);
  if (device == nullptr || device->closing) return withdrawn_.contains(id) ? ENOENT : ENOTCONN;
  answer_with(request, Encoder()(device->disk->geometry().size).take());
  return 0;
}

int BlockSession::list(Request request, std::uint32_t first) {
  // The answer goes through our loop, where the slot is known to exist.
  control_.post([request, first, current = peers(), &attachments = attachments_, &loop = loop_] {
    std::vector<ExportListing> listings;
    for (ExportSummary& one : attachments.list(current))
      listings.push_back({std::move(one.name), one.size, one.read_only, one.shared});
    const auto wanted = std::span(listings).subspan(std::min<std::size_t>(first, listings.size()));
    loop.post([request, page = encode_listing_page(wanted)] { answer_with(request, page); });
  });
  return 0;
}

// News, and closing.

void BlockSession::hear(std::uint32_t id, Attachment::News news) {
  using enum Attachment::News;
  if (news == resized) return announce_news();
  if (news == throttled) {
    const rnbd::NumberMessage notice{{rnbd::kThrottleNotice}, id};
    return void(session_.send(std::array{wire_bytes(notice)}));
  }
  if ((news == withdrawn || news == evicted) && find_open(id) != nullptr) {
    if (news == withdrawn) withdrawn_.insert(id);
    announce_news();  // The client then asks, and so finds out while idle.
  }
  if (news != out_of_reach) return start_closing(id);
  // Devices that are closing count too: their requests are stuck all the same. Linux's client would
  // fail its I/O instead of turning to another server.
  const auto is_out_of_reach = [](const auto& entry) {
    return entry.second.opened.attachment->exported().volume->is_out_of_reach();
  };
  if (!session_.is_open() || !session_.peer().is_farblk ||
      !std::ranges::all_of(devices_, is_out_of_reach))
    return;
  log::warning("session {}: closing it, since its disks are out of reach", session_.name());
  session_.close();
}

// If it is lost with its path, the client asks by itself when a path changes.
void BlockSession::announce_news() {
  const rnbd::Header notice{rnbd::kResizeNotice};
  session_.send(std::array{wire_bytes(notice)});
}

int BlockSession::close(Request request, std::uint32_t id, bool give_up_claim) {
  const auto found = devices_.find(id);
  if (found == devices_.end()) {
    resp_rdma(request, 0);
    return 0;
  }
  found->second.opened.attachment->close(give_up_claim, [request] { resp_rdma(request, 0); });
  start_closing(id);
  return 0;
}

void BlockSession::start_closing(std::uint32_t id) {
  Device* device = find_open(id);
  if (device == nullptr) return;
  device->closing = true;
  if (!device->has_joined) {
    groups_.remove(device->group);
    device->opened.attachment->close(false);
  }
  device->disk->close([this] { reap(); });
}

void BlockSession::close_all() {
  for (const auto& [id, device] : devices_) start_closing(id);
}

void BlockSession::reap() {
  std::erase_if(devices_, [this](const auto& entry) {
    const Device& device = entry.second;
    if (!device.closing || !device.disk->is_idle()) return false;
    log::info("session {}: closed export {}", session_.name(), device.opened.requested_name);
    return true;
  });
}

// Access.

std::vector<Peer> BlockSession::peers() const {
  std::vector<Peer> peers;
  for (PathInfo& path : session_.paths()) peers.push_back(std::move(path.peer));
  if (peers.empty()) peers.push_back(session_.peer());
  return peers;
}

bool BlockSession::admits(const Peer& peer) const {
  return std::ranges::all_of(devices_, [&](const auto& entry) {
    return entry.second.closing || entry.second.opened.attachment->admits(peer);
  });
}

std::vector<OpenedExport> BlockSession::opened() const {
  std::vector<OpenedExport> exports;
  for (const auto& [id, device] : devices_) {
    if (!device.closing) exports.push_back(device.opened);
  }
  return exports;
}

}  // namespace farblk
