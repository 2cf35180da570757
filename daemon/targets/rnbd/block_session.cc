#include "daemon/targets/rnbd/block_session.h"

#include <algorithm>

#include "core/log.h"
#include "daemon/targets/rnbd/rnbd_translation.h"

namespace farblk {
namespace {

constexpr std::size_t kMaxDevicesPerSession = 1024;

// On the control loop, which also has to be where an export's last reference goes.
void detach_claim(EventLoop& control, std::shared_ptr<const Export> offer, std::uint64_t ticket,
                  bool given_up) {
  control.post([offer = std::move(offer), ticket, given_up] {
    offer->volume->claims().detach(ticket, given_up);
  });
}

}  // namespace

BlockSession::BlockSession(Session session, EventLoop& control, ExportCatalog& catalog,
                           Standstills& standstills, QueueGroups& groups)
    : session_(std::move(session)),
      loop_(EventLoop::of(session_.loop())),
      control_(control),
      catalog_(catalog),
      standstills_(standstills),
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
    case rnbd::kQuerySize: {
      const Device* device = find_open(message->number);
      if (device == nullptr) return withdrawn_.contains(message->number) ? ENOENT : ENOTCONN;
      answer_with(request, Encoder()(device->disk->geometry().size).take());
      return 0;
    }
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
  geometry.read_only = device->reply.geometry.read_only;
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
  if (transfer.kind == IoKind::flush && transfer.error == 0 &&
      device.opened.awaits_flush_under != 0) {
    control_.post(
        [offer = device.opened.offer, ticket = std::exchange(device.opened.awaits_flush_under, 0)] {
          offer->volume->claims().note_flush(ticket);
        });
  }
  if (transfer.kind == IoKind::extents && transfer.error == 0) {
    answer_with(transfer.request, encode_extents(transfer.extents));
  } else if (transfer.in_file.keeper) {
    resp_mapped(transfer.request, std::move(transfer.in_file));
  } else if (transfer.error == kNotServedHere &&
             device.opened.offer->volume->gateway() != nullptr) {
    withdraw(device.reply.device);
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

std::unique_ptr<GatedDisk> BlockSession::open_view(const OpenedExport& opened) {
  auto view = opened.offer->open(loop_, opened.client_waits_for_room);
  view->is_abandoned = is_abandoned;
  return view;
}

int BlockSession::open(Request request, const ClientDialect& dialect) {
  auto attempt = dialect.read_open(session_, request);
  if (!attempt) return EINVAL;
  const OpenRequest& wanted = attempt->request;
  if (wanted.mode > AccessMode::migration) return EINVAL;
  for (const auto& [id, device] : devices_) {
    if (device.closing || device.joined_group || device.owner != wanted.owner ||
        device.run != wanted.run || device.opened.requested_name != wanted.name) {
      continue;
    }
    if (wanted.round < device.round) return EAGAIN;  // It was overtaken, and nobody awaits it.
    if (wanted.round == device.round) {
      // A repeat, after a failover or a kernel's reconnect.
      answer_open(request, dialect, device);
      return 0;
    }
    start_closing(id);
  }
  if (devices_.size() + opens_in_progress_ >= kMaxDevicesPerSession) return EMFILE;

  ++opens_in_progress_;
  const std::uint32_t id = next_device_++;
  const auto on_this_loop = [weak = weak_from_this(), &loop = loop_](auto work) {
    loop.post([weak, work]() mutable {
      if (const auto self = weak.lock()) work(*self);
    });
  };
  attempt->session_name = session_.name();
  attempt->peers = peers();
  attempt->evict = closer_for(id);
  attempt->withdraw = closer_for(id, &BlockSession::withdraw);
  control_.post(
      [=, &dialect, &catalog = catalog_, &standstills = standstills_, asked = std::move(*attempt)] {
        open_export(catalog, standstills, asked, [=, &dialect](OpenOutcome outcome) {
          on_this_loop([=, &dialect, outcome = std::move(outcome)](BlockSession& self) mutable {
            self.finish_open(request, dialect, id, asked, std::move(outcome));
          });
        });
      });
  return 0;
}

void BlockSession::finish_open(Request request, const ClientDialect& dialect, std::uint32_t id,
                               const OpenAttempt& attempt, OpenOutcome outcome) {
  --opens_in_progress_;
  std::unique_ptr<GatedDisk> disk;
  try {
    // A path may have joined meanwhile.
    if (outcome.offer && (!session_.is_open() || !allows_all(catalog_, *outcome.offer, peers()))) {
      throw Error(ENOENT, "the session has ended, or lost its access");
    }
    if (outcome.offer)
      disk = open_view(
          {.offer = outcome.offer, .client_waits_for_room = attempt.request.waits_for_room});
  } catch (const Error& error) {
    detach_claim(control_, std::move(outcome.offer), outcome.ticket,
                 session_.is_open() && !attempt.request.expected.has_unflushed_writes);
    outcome.reply = {.error = static_cast<std::uint16_t>(error.code()), .reason = error.what()};
  }
  const std::string& name = attempt.request.name;
  if (!disk) {
    // A mapping whose export is missing asks again every second.
    if (const std::string refusal = name + outcome.reply.reason;
        std::exchange(last_refusal_, refusal) != refusal) {
      log::warning("session {}: cannot open export {}: {}", session_.name(), name,
                   outcome.reply.reason);
    }
    dialect.answer_open(session_, request, name, outcome.reply);
    return;
  }

  last_refusal_.clear();
  const bool read_only = outcome.reply.geometry.read_only;
  log::info("session {}: opened export {} for {}", session_.name(), name,
            read_only ? "reading" : "writing");
  outcome.reply.device = id;
  Device& device = devices_[id];
  device = {.opened = {.offer = std::move(outcome.offer),
                       .requested_name = name,
                       .mode = read_only ? AccessMode::read_only : attempt.request.mode,
                       .client_waits_for_room = attempt.request.waits_for_room,
                       .awaits_flush_under = outcome.awaits_flush ? outcome.ticket : 0},
            .owner = attempt.request.owner,
            .run = attempt.request.run,
            .round = attempt.request.round,
            .reply = std::move(outcome.reply),
            .ticket = outcome.ticket,
            .disk = std::move(disk)};
  if (outcome.replays_for_free) device.disk->exempt_replay_from_limit();
  if (device.round != 0) {
    device.reply.group = loop_.random_uuid();
    device.led_group = groups_.add({device.opened, device.reply}, closer_for(id));
  }
  answer_open(request, dialect, device);
}

int BlockSession::join(Request request) {
  const auto wanted = decode<JoinRequest>(request.header());
  if (!wanted || request.data().size() != kExtensionReplySize) return EINVAL;
  auto group = groups_.find(wanted->group);
  if (!group) return ENOTCONN;
  const ClientDialect& dialect = *ClientDialect::of_open(rnbd::kOpenWithEvidence);
  for (const auto& [id, device] : devices_) {
    if (device.joined_group != group) continue;
    if (device.closing) return ENOTCONN;
    answer_open(request, dialect, device);  // A repeat, after a failover.
    return 0;
  }
  if (devices_.size() + opens_in_progress_ >= kMaxDevicesPerSession) return EMFILE;

  const std::uint32_t id = next_device_++;
  auto place = group->join(*this, closer_for(id));
  if (!place) return ENOTCONN;
  Device device{.opened = std::move(place->opened),
                .reply = std::move(place->reply),
                .joined_group = std::move(group)};
  device.reply.device = id;
  try {
    if (!session_.is_open() || !allows_all(catalog_, *device.opened.offer, peers()))
      throw Error(ENOENT, "the session has ended, or has no access");
    device.disk = open_view(device.opened);
  } catch (const Error& error) {
    let_go(device);
    return error.code();
  }
  log::info("session {}: joined export {}", session_.name(), device.opened.requested_name);
  answer_open(request, dialect, devices_[id] = std::move(device));
  return 0;
}

void BlockSession::answer_open(Request request, const ClientDialect& dialect,
                               const Device& device) {
  OpenReply reply = device.reply;
  reply.geometry.size = device.disk->geometry().size;
  dialect.answer_open(session_, request, device.opened.requested_name, reply);
}

// Closing: refuse new I/O, wait for what has started, and only then let go of the claim.

int BlockSession::close(Request request, std::uint32_t id, bool give_up_claim) {
  const auto found = devices_.find(id);
  if (found == devices_.end()) {
    resp_rdma(request, 0);
    return 0;
  }
  found->second.claim_given_up = give_up_claim;
  found->second.close_requests.push_back(request);
  start_closing(id);
  return 0;
}

// For any thread.
std::function<void()> BlockSession::closer_for(std::uint32_t id,
                                               void (BlockSession::*how)(std::uint32_t)) {
  return [weak = weak_from_this(), &loop = loop_, id, how] {
    loop.post([weak, id, how] {
      if (const auto self = weak.lock()) ((*self).*how)(id);
    });
  };
}

void BlockSession::start_closing(std::uint32_t id) {
  Device* device = find_open(id);
  if (device == nullptr) return;
  device->closing = true;
  if (device->led_group) device->led_group->end();
  device->disk->close([this] { reap(); });
}

void BlockSession::withdraw(std::uint32_t id) {
  if (find_open(id) == nullptr) return;
  withdrawn_.insert(id);
  start_closing(id);
  BlockService::announce_resize(session_);  // The client then asks, and so finds out while idle.
}

void BlockSession::close_all() {
  for (const auto& [id, device] : devices_) start_closing(id);
}

void BlockSession::force_close(const Export& offer) {
  for (const auto& [id, device] : devices_) {
    if (device.closing || device.opened.offer.get() != &offer) continue;
    // Otherwise the mapping would take it for an accident, and join again.
    device.joined_group ? device.joined_group->close_first() : start_closing(id);
  }
}

void BlockSession::reap() {
  for (auto& [id, device] : devices_) {
    if (!device.closing || !device.disk->is_idle()) continue;
    log::info("session {}: closed export {}", session_.name(), device.opened.requested_name);
    device.disk.reset();
    let_go(device);
  }
  std::erase_if(devices_, [](const auto& entry) { return !entry.second.disk; });
}

void BlockSession::let_go(Device& device) {
  auto finish = [&control = control_, offer = std::move(device.opened.offer),
                 ticket = device.ticket, given_up = device.claim_given_up,
                 requests = std::move(device.close_requests)]() mutable {
    detach_claim(control, std::move(offer), ticket, given_up);
    for (const Request request : requests) resp_rdma(request, 0);
  };
  if (device.led_group) return device.led_group->when_empty(std::move(finish));
  finish();
  if (device.joined_group) device.joined_group->leave(*this);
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
    return entry.second.closing || catalog_.allows(*entry.second.opened.offer, peer);
  });
}

// Devices that are closing count too: their requests are stuck all the same.
bool BlockSession::is_cut_off() const {
  return !devices_.empty() && std::ranges::all_of(devices_, [](const auto& entry) {
    return entry.second.opened.offer->volume->is_cut_off();
  });
}

void BlockSession::recheck_access() {
  const std::vector<Peer> current = peers();
  for (const auto& [id, device] : devices_) {
    if (!device.closing && !allows_all(catalog_, *device.opened.offer, current)) withdraw(id);
  }
}

std::vector<OpenedExport> BlockSession::opened() const {
  std::vector<OpenedExport> exports;
  for (const auto& [id, device] : devices_) {
    if (!device.closing) exports.push_back(device.opened);
  }
  return exports;
}

int BlockSession::list(Request request, std::uint32_t first) {
  // Thousands of exports would hold up this loop. The answer goes through our loop, where the slot
  // is known to exist.
  control_.post([request, first, current = peers(), &catalog = catalog_, &loop = loop_] {
    std::vector<ExportListing> listings;
    for (const auto& offer : catalog.list(current.front())) {
      if (!allows_all(catalog, *offer, current)) continue;
      const Geometry geometry = offer->volume->geometry();
      listings.push_back(
          {offer->name, geometry.size, offer->read_only || geometry.read_only, offer->shared});
    }
    const auto wanted = std::span(listings).subspan(std::min<std::size_t>(first, listings.size()));
    loop.post([request, page = encode_listing_page(wanted)] { answer_with(request, page); });
  });
  return 0;
}

}  // namespace farblk
