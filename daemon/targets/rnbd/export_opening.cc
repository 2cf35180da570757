#include "daemon/targets/rnbd/export_opening.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "daemon/exports/read_only_twin.h"

namespace farblk {
namespace {

OpenOutcome failed_open(int error, std::string reason) {
  // On any other code, a mapping of release 0.1.0 would block.
  if (error == ENOMEDIUM)
    return {.reply = {.error = EAGAIN, .reason = std::move(reason), .is_unavailable = true}};
  return {.reply = {.error = static_cast<std::uint16_t>(error), .reason = std::move(reason)}};
}

bool has_lost_writes(const OpenRequest& request, const OpenReply& now) {
  return request.resumes && request.expected.has_unflushed_writes &&
         request.expected.cache_epoch != now.cache_epoch;
}

// Empty if the disk is as the mapping left it, or can be made so. Other writers aside.
std::string why_not_resumable(const OpenRequest& request, const OpenReply& now,
                              const Storage& storage) {
  const Expectation& expected = request.expected;
  if (expected.disk_id != now.disk_id &&
      std::ranges::count(storage.former_ids(), expected.disk_id) == 0) {
    return fmt::format("it is another disk now ({}, not {})", now.disk_id, expected.disk_id);
  }
  if (now.geometry.size < expected.size) {
    return fmt::format("it has shrunk from {} to {} bytes", expected.size, now.geometry.size);
  }
  if (has_lost_writes(request, now) && !(request.can_replay && now.allows_replay))
    return std::string(kWritesMayBeLost);
  const bool goes_on_writing = expected.was_writable && request.mode != AccessMode::read_only;
  return goes_on_writing && now.geometry.read_only ? "it is read-only now" : "";
}

ClaimRequest claim_for(const OpenAttempt& attempt, const Export& offer, bool replays) {
  const OpenRequest& request = attempt.request;
  ClaimRequest claim{.claimant = {.owner = request.owner,
                                  .run = request.run,
                                  .hostname = attempt.peers.front().hostname,
                                  .address = attempt.peers.front().address,
                                  .session = attempt.session_name,
                                  .kernel_mapping = attempt.kernel_mapping},
                     .migration = request.mode == AccessMode::migration,
                     .has_written = request.expected.was_writable,
                     .shared = offer.shared,
                     .replays = replays,
                     .has_flushed_all = !request.resumes || !request.expected.has_unflushed_writes,
                     .is_durable = offer.sync,
                     .can_reopen = attempt.kernel_mapping == 0,
                     .evict = attempt.evict,
                     .withdraw = attempt.withdraw};
  if (request.resumes && request.expected.was_writable) {
    claim.generation = request.expected.generation;
  }
  return claim;
}

std::shared_ptr<void> settle(Standstills& standstills, const std::shared_ptr<Volume>& volume,
                             const Done& done) {
  std::vector<Standstills::Subject> subjects;
  subjects.push_back(standstills.subject_for(volume));
  subjects.front().awaits_lost_writes = false;  // The claims see to that.
  return standstills.begin(std::move(subjects),
                           [done](TimePoint, const Error* error) { done(error); });
}

void open_found_export(std::shared_ptr<const Export> offer, Standstills& standstills,
                       const OpenAttempt& attempt, const std::function<void(OpenOutcome)>& done) {
  const OpenRequest& request = attempt.request;
  OpenOutcome outcome{.offer = std::move(offer)};
  Volume& volume = *outcome.offer->volume;
  OpenReply& reply = outcome.reply;
  reply = {.geometry = volume.geometry(),
           .disk_id = volume.storage().id(),
           .cache_epoch = volume.storage().has_cache() ? volume.claims().cache_epoch() : Uuid(),
           .writes_are_durable = outcome.offer->sync || !volume.storage().has_cache(),
           .has_gateways = volume.gateway() != nullptr};
  const bool wants_to_write = request.mode != AccessMode::read_only;
  reply.geometry.read_only |= outcome.offer->read_only || !wants_to_write;
  if (!attempt.accepts_read_only && wants_to_write && reply.geometry.read_only) {
    done(failed_open(EROFS, "it is read-only, so map it with access_mode=ro"));
    return;
  }
  reply.allows_replay =
      !reply.geometry.read_only && !outcome.offer->shared && volume.storage().can_be_fenced();
  if (request.resumes && reply.geometry.size < request.expected.size && reply.has_gateways &&
      !volume.gateway()->has_rechecked_size(request.expected.size)) {
    done(failed_open(EAGAIN, "it may have grown through another gateway"));
    return;
  }
  if (auto why = request.resumes ? why_not_resumable(request, reply, volume.storage()) : "";
      !why.empty()) {
    done(failed_open(ESTALE, std::move(why)));
    return;
  }
  if (reply.geometry.read_only) {
    // Linux's client would give the disk up instead of asking again.
    const bool must_wait = volume.claims().awaits_replay() && attempt.kernel_mapping == 0;
    done(must_wait ? failed_open(ENOMEDIUM, std::string(kAwaitsReplay)) : std::move(outcome));
    return;
  }
  const bool replays = has_lost_writes(request, reply);
  ClaimRequest wanted = claim_for(attempt, *outcome.offer, replays);
  if (volume.storage().has_cache())
    wanted.settle = std::bind_front(settle, std::ref(standstills), outcome.offer->volume);
  volume.acquire_claim(std::move(wanted),
                       [outcome, replays, done](const ClaimResult& claim) mutable {
                         outcome.ticket = claim.ticket;
                         outcome.reply.generation = claim.generation;
                         outcome.reply.allows_replay &= claim.is_sole_writer;
                         outcome.reply.writes_are_durable |= claim.writes_through;
                         outcome.awaits_flush = replays || claim.writes_through;
                         outcome.replays_for_free = replays && claim.had_lost_writes;
                         done(claim.error == 0 ? outcome : failed_open(claim.error, claim.reason));
                       });
}

}  // namespace

bool allows_all(ExportCatalog& catalog, const Export& offer, const std::vector<Peer>& peers) {
  return std::ranges::all_of(peers, [&](const Peer& peer) { return catalog.allows(offer, peer); });
}

void open_export(ExportCatalog& catalog, Standstills& standstills, const OpenAttempt& attempt,
                 const std::function<void(OpenOutcome)>& done) {
  const auto on_found = [&catalog, &standstills, attempt, done](std::shared_ptr<const Export> offer,
                                                                const Error* error) {
    // A reader needs no more than the right to read, and a session has that of its weakest path.
    if (offer && (attempt.request.mode == AccessMode::read_only ||
                  !allows_all(catalog, *offer, attempt.peers))) {
      offer = limited_to(Right::read, std::move(offer));
    }
    const bool is_cut_off =
        offer && offer->volume->is_cut_off() && allows_all(catalog, *offer, attempt.peers);
    if (is_cut_off || (error != nullptr && error->code() == ENOMEDIUM)) {
      done(failed_open(ENOMEDIUM, "its disk is unavailable; see 'farblk status' on the server"));
    } else if (error != nullptr) {
      done(failed_open(EAGAIN, fmt::format("the server cannot open it ({}); see its log",
                                           errno_text(error->code()))));
    } else if (!offer || !allows_all(catalog, *offer, attempt.peers)) {
      done(failed_open(
          ENOENT, "the server has no such export, or none for this client, who may need allow=" +
                      rule_for(attempt.peers.back())));
    } else {
      open_found_export(std::move(offer), standstills, attempt, done);
    }
  };
  catalog.find(attempt.request.name, attempt.peers.front(), attempt.session_name, on_found);
}

}  // namespace farblk
