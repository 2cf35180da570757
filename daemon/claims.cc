#include "daemon/claims.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

std::string describe_claimant(const Claimant& claimant) {
  return fmt::format("host {}, address {}, session {}",
                     claimant.hostname.empty() ? "unknown" : claimant.hostname, claimant.address,
                     claimant.session);
}

}  // namespace

Claims::Claims(EventLoop& loop, StateStore& store, std::string disk_id, std::string cache_id,
               Duration grace)
    : loop_(loop),
      store_(store),
      disk_id_(std::move(disk_id)),
      cache_id_(std::move(cache_id)),
      grace_(grace),
      cache_epoch_(loop.random_uuid()),
      grace_ends_(loop, [this] { note_change(); }) {
  if (const auto record = store_.load(record_name())) load_epoch(*record);
}

void Claims::take_over() {
  if (keeps_record_) return;
  if (const auto record = store_.load(record_name())) {
    load_epoch(*record);
    load_writers(*record);
  }
  keeps_record_ = true;
  watch_grace();
}

bool Claims::holds(const Writer& writer) const {
  return writer.ticket != 0 || loop_.now() < writer.held_until;
}

Claims::Writer* Claims::find(const Uuid& owner) {
  const auto found = std::ranges::find_if(
      writers_, [&](const Writer& writer) { return writer.claimant.owner == owner; });
  return found == writers_.end() ? nullptr : &*found;
}

void Claims::acquire(ClaimRequest request, std::function<void(const ClaimResult&)> done) {
  waiters_.push_back({std::move(request), std::move(done)});
  serve_waiters();
}

void Claims::serve_waiters() {
  for (Waiter& waiter : std::exchange(waiters_, {})) {
    if (const auto refusal = objection(waiter.request)) {
      waiter.done(*refusal);
    } else if (evict_predecessors(waiter.request.claimant.owner)) {
      waiters_.push_back(std::move(waiter));
    } else {
      waiter.done(grant(waiter.request));
    }
  }
}

std::optional<ClaimResult> Claims::objection(const ClaimRequest& request) {
  const Writer* own = find(request.claimant.owner);
  if (own != nullptr && own->claimant.run > request.claimant.run) {
    return ClaimResult{ESTALE, "a later start of this mapping has taken over (" +
                                   describe_claimant(own->claimant) + ")"};
  }
  if (own != nullptr && own->revoked) own = nullptr;
  const bool own_holds = own != nullptr && holds(*own);

  const Writer* other = nullptr;
  std::size_t other_holders = 0;
  for (const Writer& writer : writers_) {
    if (&writer == own || writer.revoked) continue;
    if (other == nullptr || holds(writer)) other = &writer;
    if (holds(writer)) ++other_holders;
  }
  const bool undisturbed =
      own != nullptr && own->generation == request.generation && (own_holds || other == nullptr);
  if (request.generation && !undisturbed) {
    return ClaimResult{
        ESTALE,
        other != nullptr
            ? "it has had another writer meanwhile (" + describe_claimant(other->claimant) + ")"
            : "it has had another writer meanwhile, or its claim was released"};
  }
  if (own_holds || request.shared || other_holders <= (request.migration ? 1 : 0))
    return std::nullopt;
  std::string reason = "it is held by another writer (" + describe_claimant(other->claimant) + ")";
  if (other->ticket == 0) {
    const auto left = std::chrono::ceil<std::chrono::seconds>(other->held_until - loop_.now());
    reason += fmt::format(", which has lost its session and has {} s to return", left.count());
  }
  return ClaimResult{EBUSY, reason};
}

// Returns whether a writer that must be gone first still has I/O in flight.
bool Claims::evict_predecessors(const Uuid& owner) {
  bool must_wait = false;
  for (Writer& writer : writers_) {
    if (writer.ticket == 0 || (writer.claimant.owner != owner && !writer.revoked)) continue;
    must_wait = true;
    if (writer.evict) loop_.post(std::exchange(writer.evict, nullptr));
  }
  return must_wait;
}

ClaimResult Claims::grant(ClaimRequest& request) {
  const std::vector<Writer> before = writers_;
  const Uuid owner = request.claimant.owner;
  if (const Writer* own = find(owner); own == nullptr || !holds(*own)) {
    // Whoever is away now cannot know what this one writes, and so may not resume.
    std::erase_if(writers_, [&](const Writer& writer) {
      return writer.ticket == 0 && writer.claimant.owner != owner;
    });
  }
  Writer* own = find(owner);
  if (own == nullptr) own = &writers_.emplace_back();
  own->transient = request.transient || request.shared;
  if (own->generation == 0 && !own->transient) own->generation = ++last_generation_;
  own->claimant = std::move(request.claimant);
  own->ticket = ++last_ticket_;
  own->evict = std::move(request.evict);
  try {
    save();
  } catch (const Error& error) {
    log::error("disk {}: {}", disk_id_, error.what());
    writers_ = before;
    return {EAGAIN, "the server cannot store its claim; see its log"};
  }
  return {.ticket = own->ticket, .generation = own->generation};
}

void Claims::detach(std::uint64_t ticket, bool given_up) {
  const auto writer = std::ranges::find(writers_, ticket, &Writer::ticket);
  if (ticket == 0 || writer == writers_.end()) return;
  // Those whose claim ran out while this one could write have lost their place.
  const Uuid owner = writer->claimant.owner;
  std::erase_if(writers_, [&](const Writer& other) { return !holds(other); });

  Writer& leaver = *find(owner);
  leaver.ticket = 0;
  leaver.evict = nullptr;
  leaver.held_until = given_up ? TimePoint::min() : loop_.now() + grace_;
  // A sole writer that gave up stays on record, so that it can resume if nobody else comes.
  if (leaver.transient || leaver.revoked || (given_up && writers_.size() > 1)) {
    writers_.erase(writers_.begin() + (&leaver - writers_.data()));
  }
  note_change();
  serve_waiters();
}

// The end of a grace period is stored too, or a restart would bring the claim back to life.
void Claims::watch_grace() {
  TimePoint next = TimePoint::max();
  for (const Writer& writer : writers_) {
    if (writer.ticket == 0 && holds(writer)) next = std::min(next, writer.held_until);
  }
  next == TimePoint::max() ? grace_ends_.cancel() : grace_ends_.start(next - loop_.now());
}

void Claims::note_change() {
  watch_grace();
  try {
    save();
  } catch (const Error& error) {
    log::warning("disk {}: after a restart, an old claim will be held again: {}", disk_id_,
                 error.what());
  }
}

void Claims::release_all() {
  std::erase_if(writers_, [](const Writer& writer) { return writer.ticket == 0; });
  for (Writer& writer : writers_) writer.revoked = true;
  evict_predecessors({});
  save();
}

void Claims::renew_grace() {
  for (Writer& writer : writers_) {
    if (writer.held_until != TimePoint::min()) writer.held_until = loop_.now() + grace_;
  }
  watch_grace();
}

std::vector<ClaimInfo> Claims::holders() const {
  std::vector<ClaimInfo> infos;
  for (const Writer& writer : writers_) {
    if (holds(writer)) infos.push_back({writer.claimant, writer.generation, writer.ticket != 0});
  }
  return infos;
}

void Claims::mark_clean() {
  if (!stored_text_.empty()) save(true);  // Otherwise nobody has ever written.
}

void Claims::save(bool clean) {
  if (!keeps_record_) return;
  StateRecord record;
  record.set("disk", disk_id_);
  record.set("cache", cache_id_);
  record.set("cache-epoch", to_hex(cache_epoch_));
  record.set("clean", clean ? 1 : 0);
  record.set("generation", last_generation_);
  std::uint64_t count = 0;
  for (const Writer& writer : writers_) {
    if (writer.transient || writer.revoked) continue;
    const std::string prefix = fmt::format("writer.{}.", count++);
    record.set(prefix + "owner", to_hex(writer.claimant.owner));
    record.set(prefix + "run", writer.claimant.run);
    record.set(prefix + "hostname", writer.claimant.hostname);
    record.set(prefix + "address", writer.claimant.address);
    record.set(prefix + "session", writer.claimant.session);
    record.set(prefix + "generation", writer.generation);
    record.set(prefix + "held", holds(writer) ? 1 : 0);
  }
  record.set("writers", count);
  // A reconnect usually changes nothing, and then does not wait for the disk.
  std::string text = record.serialize();
  if (text == stored_text_) return;
  stored_text_ = "unknown";  // A failed save may have taken effect.
  store_.save(record_name(), record);
  stored_text_ = std::move(text);
}

void Claims::load_epoch(const StateRecord& record) {
  if (record.text("disk") != disk_id_) record.reject("it belongs to another disk");
  const bool nothing_was_lost = record.number("clean") != 0 || record.text("cache") == cache_id_;
  cache_epoch_ = nothing_was_lost ? record.uuid("cache-epoch") : loop_.random_uuid();
}

void Claims::load_writers(const StateRecord& record) {
  writers_.clear();
  last_generation_ = record.number("generation");
  for (std::uint64_t index = 0; index < record.number("writers"); ++index) {
    const std::string prefix = fmt::format("writer.{}.", index);
    const bool held = record.number(prefix + "held") != 0;
    writers_.push_back({.claimant = {.owner = record.uuid(prefix + "owner"),
                                     .run = record.number(prefix + "run"),
                                     .hostname = record.text(prefix + "hostname"),
                                     .address = record.text(prefix + "address"),
                                     .session = record.text(prefix + "session")},
                        .generation = record.number(prefix + "generation"),
                        .held_until = held ? loop_.now() + grace_ : TimePoint::min()});
  }
  stored_text_ = record.serialize();
}

std::string Claims::record_name() const { return to_file_name(disk_id_) + ".claims"; }

}  // namespace farblk
