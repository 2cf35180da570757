#include "daemon/exports/attachments.h"

#include <algorithm>

#include "core/log.h"
#include "core/loop/join.h"
#include "daemon/volume/comparison.h"

namespace farblk {
namespace {

using enum Denial::Kind;

constexpr std::chrono::seconds kLongestWait{35};  // A start waits 30 s for a lock.
constexpr std::chrono::milliseconds kWaiterRecheck{250};
constexpr const char* kDiskIsUnavailable =
    "its disk is unavailable; see 'farblk status' on the server";

Terms terms_for(const Export& exported, bool may_write) {
  Volume& volume = *exported.volume;
  const Storage& storage = *volume.storage();
  Terms terms{.geometry = volume.geometry(),
              .disk_id = volume.id(),
              .cache_epoch = volume.cache_epoch(),
              .can_be_fenced = storage.can_be_fenced(),
              .writes_are_durable = exported.sync || !storage.has_cache(),
              .has_other_servers = volume.has_other_servers()};
  terms.geometry.read_only |= exported.read_only || !may_write;
  if (terms.geometry.read_only) terms.generation = volume.claims().rollbacks();
  terms.allows_replay = !terms.geometry.read_only && !exported.shared && terms.can_be_fenced;
  return terms;
}

Right right_needed_for(const Terms& terms) {
  return terms.geometry.read_only ? Right::read : Right::write;
}

bool has_lost_writes(const Intent& intent, const Terms& now) {
  return intent.resumes && intent.expected.has_unflushed_writes &&
         intent.expected.cache_epoch != now.cache_epoch;
}

// Empty if the disk is as the client left it, or can be made so. Other writers aside.
std::string why_not_resumable(const Intent& intent, const Terms& now, Volume& volume) {
  const Expectation& expected = intent.expected;
  if (!volume.was_called(expected.disk_id))
    return fmt::format("it is another disk now ({}, not {})", now.disk_id, expected.disk_id);
  if (!expected.was_writable && expected.generation < volume.claims().rollbacks())
    return "it has been rolled back to a snapshot";
  if (now.geometry.size < expected.size)
    return fmt::format("it has shrunk from {} to {} bytes", expected.size, now.geometry.size);
  if (has_lost_writes(intent, now) && !(intent.can_replay && now.allows_replay))
    return std::string(kWritesMayBeLost);
  const bool goes_on_writing = expected.was_writable && intent.use != Intent::Use::read;
  return goes_on_writing && now.geometry.read_only ? "it is read-only now" : "";
}

std::optional<Denial> objection_to_host(const Intent& intent, Volume& volume) {
  if (!intent.host) return std::nullopt;
  const DiskKey known = intent.host->key, now = key_of(volume);
  // The right disk may yet come back, as when its filesystem is mounted late.
  if (known.identity != now.identity || known.rollbacks > now.rollbacks)
    return Denial{unavailable,
                  "it asks for another disk; 'farblk export list' shows this one's name"};
  if (known.rollbacks < now.rollbacks) {
    return Denial{
        cannot_resume,
        "the disk has been rolled back to a snapshot; 'farblk export list' shows its new name"};
  }
  return volume.claims().hosts().objection_to_attaching(intent.claimant.owner);
}

std::vector<Attachment::Baseline> baselines_for(const ExportTable& table, const Export& exported,
                                                std::span<const Peer> peers) {
  const ExportEntry* own = table.named(exported.name);
  if (own == nullptr || !own->snapshot) return {};
  std::vector<Attachment::Baseline> baselines;
  for (const ExportEntry* entry : table.snapshots_of(own->snapshot->export_name)) {
    if (!entry->exported || right_to(table, *entry, peers) == Right::none) continue;
    const Volume& volume = *entry->exported->volume;
    baselines.push_back(
        {entry->snapshot_name(), volume.id(), comparison_of(*exported.volume, volume)});
  }
  return baselines;
}

void log_refusal(const ExportTable& table, const ExportEntry& entry, const Peer& peer) {
  if (rules_of(table, entry) == nullptr) {
    return log::warning("export {}: refused {}, since it is orphaned or its record is damaged",
                        entry.spec.name, describe_peer(peer));
  }
  log::warning("export {}: no allow rule admits {}; allow={} would", entry.spec.name,
               describe_peer(peer), rule_for(peer));
}

}  // namespace

Attachments::Attachments(EventLoop& control, const ExportTable& table, const NameLocks& locks,
                         ExportSearch& search, Standstills& standstills)
    : control_(control),
      table_(table),
      locks_(locks),
      search_(search),
      standstills_(standstills),
      serve_waiters_(control, [this] {
        for (Request& request : std::exchange(waiters_, {})) serve(std::move(request));
      }) {}

void Attachments::attach(const std::string& name, Intent intent, Attached done) {
  serve({name, std::move(intent), std::move(done), control_.now() + kLongestWait});
}

void Attachments::serve(Request request) {
  if (has_stopped_) return request.deny(try_again, "the server is stopping");
  if (const ExportEntry* entry = table_.named(request.name))
    return admit(entry, std::move(request));
  search_.find(request.name, request.intent.peers.front(), request.intent.session_name,
               [this, request](const ExportEntry* entry, const Error* error) {
                 if (error == nullptr) return admit(entry, request);
                 request.deny(try_again, fmt::format("the server cannot open it ({}); see its log",
                                                     errno_text(error->code())));
               });
}

void Attachments::put_off(Request request, bool must_wait, const Denial& denial) {
  if (!must_wait || control_.now() >= request.until) return request.done(nullptr, denial);
  waiters_.push_back(std::move(request));
  if (!serve_waiters_.is_running()) serve_waiters_.start(kWaiterRecheck);
}

void Attachments::admit(const ExportEntry* entry, Request request) {
  const Intent& intent = request.intent;
  const Right right = entry != nullptr ? right_to(table_, *entry, intent.peers) : Right::none;
  // Until a snapshot's export is open, its rules are unknown. This client cannot simply ask again.
  if (right == Right::none && intent.resumes && intent.late_writer_name && entry != nullptr &&
      entry->snapshot) {
    const ExportEntry* origin = table_.named(entry->snapshot->export_name);
    if (origin != nullptr && !origin->exported)
      return request.deny(unavailable, kDiskIsUnavailable);
  }
  if (right == Right::none) {
    const Peer& weakest = *std::ranges::min_element(intent.peers, {}, [&](const Peer& peer) {
      return entry != nullptr ? right_to(table_, *entry, {&peer, 1}) : Right::none;
    });
    if (entry != nullptr) log_refusal(table_, *entry, weakest);
    return request.deny(
        unknown_export,
        fmt::format("the server has no such export, or none for this client, who may need {}={}",
                    intent.use == Intent::Use::read ? "allow-ro" : "allow", rule_for(weakest)));
  }
  if (locks_.keeps_users_out(entry->spec.name,
                             entry->exported ? entry->exported->volume.get() : nullptr))
    return put_off(std::move(request), true, {try_again, "a command is changing it"});

  const bool waits = !intent.asks_again;
  if (!entry->exported)
    return put_off(std::move(request), waits && entry->is_being_opened,
                   {unavailable, kDiskIsUnavailable});
  Volume& volume = *entry->exported->volume;
  if (volume.is_out_of_reach())
    return put_off(std::move(request), waits, {unavailable, kDiskIsUnavailable});
  if (!volume.claims().rolling_back_to().empty())
    return put_off(std::move(request), waits, {unavailable, std::string(kAwaitsRollback)});
  if (const auto denial = objection_to_host(intent, volume)) return request.done(nullptr, *denial);
  Terms terms =
      terms_for(*entry->exported, right == Right::write && intent.use != Intent::Use::read);
  if (intent.use == Intent::Use::write && terms.geometry.read_only)
    return request.deny(read_only, "it is read-only, so map it with access_mode=ro");
  if (intent.resumes && volume.may_have_grown_to(intent.expected.size))
    return request.deny(try_again, "it may have grown through another gateway");
  if (auto why = intent.resumes ? why_not_resumable(intent, terms, volume) : ""; !why.empty())
    return request.deny(cannot_resume, std::move(why));
  // A writer that asks again is left to the claims, since it may be the very one that replays.
  if (volume.claims().awaits_replay() && (waits || terms.geometry.read_only))
    return put_off(std::move(request), waits, {unavailable, std::string(kAwaitsReplay)});
  grant(entry->exported, std::move(terms), request);
}

// It counts as a user from here on, also while its claim is being stored.
void Attachments::grant(const std::shared_ptr<const Export>& exported, Terms terms,
                        const Request& request) {
  const Intent& intent = request.intent;
  Admission admission = admission_to(table_, *exported, right_needed_for(terms));
  const auto attachment = std::make_shared<Attachment>(
      control_, exported, intent, std::move(terms), std::move(admission),
      baselines_for(table_, *exported, intent.peers));
  std::erase_if(attachments_, [](const auto& one) { return one.expired(); });
  attachments_.push_back(attachment);
  const bool may_write = !attachment->terms().geometry.read_only;
  if (may_write) {
    attachment->join(holder_for(*exported, intent),
                     claim_for(*exported, intent, attachment->terms()));
  }
  if (intent.host) {
    return attachment->begin_tenure(
        standstills_, [attachment, done = request.done](const Error* error) {
          error == nullptr ? done(attachment, {}) : done(nullptr, {try_again, error->what()});
        });
  }
  if (!may_write) return request.done(attachment, {});
  if (intent.late_writer_name && !intent.has_kept_claim) return request.done(attachment, {});
  attachment->claim([attachment, done = request.done](const std::optional<Denial>& denial) {
    if (!denial) return done(attachment, {});
    attachment->close(false);
    done(nullptr, *denial);
  });
}

std::shared_ptr<ClaimHolder> Attachments::holder_for(const Export& exported, const Intent& intent) {
  if (!intent.late_writer_name) return std::make_shared<ClaimHolder>(control_, exported.volume);
  std::erase_if(late_writers_, [](const auto& entry) { return entry.second.expired(); });
  auto& known =
      late_writers_[{exported.volume.get(), exported.shared ? "" : *intent.late_writer_name}];
  auto holder = known.lock();
  if (!holder || !holder->takes_members())
    known = holder = std::make_shared<ClaimHolder>(control_, exported.volume);
  return holder;
}

ClaimRequest Attachments::claim_for(const Export& exported, const Intent& intent,
                                    const Terms& terms) {
  if (intent.late_writer_name && !intent.has_kept_claim)
    return {.claimant = intent.claimant, .shared = exported.shared, .transient = true};
  ClaimRequest claim{.claimant = intent.claimant,
                     .migration = intent.is_migration,
                     .has_written = intent.expected.was_writable,
                     .shared = exported.shared,
                     .replays = has_lost_writes(intent, terms),
                     .has_flushed_all = !intent.resumes || !intent.expected.has_unflushed_writes,
                     .is_durable = exported.sync,
                     .can_reopen = intent.can_reopen,
                     .transient = intent.late_writer_name.has_value(),
                     .is_host = intent.host.has_value(),
                     .rollbacks = intent.host ? intent.host->key.rollbacks : 0};
  if (intent.resumes && intent.expected.was_writable) claim.generation = intent.expected.generation;
  if (!exported.volume->storage()->has_cache()) return claim;
  claim.settle = [&standstills = standstills_, volume = exported.volume](const Done& done) {
    // The claims see to lost writes themselves.
    return standstills.begin(
        {volume}, [done](TimePoint, const Error* error) { done(error); },
        Standstills::LostWrites::ignore);
  };
  return claim;
}

std::vector<ExportSummary> Attachments::list(std::span<const Peer> peers) const {
  std::vector<ExportSummary> summaries;
  for (const auto& [name, entry] : table_.named()) {
    const Right right = right_to(table_, entry, peers);
    if (!entry.exported || right == Right::none) continue;
    const Geometry geometry = entry.exported->volume->geometry();
    summaries.push_back({name, geometry.size,
                         right == Right::read || entry.exported->read_only || geometry.read_only,
                         entry.exported->shared, entry.snapshot.has_value(),
                         key_of(*entry.exported->volume)});
  }
  return summaries;
}

std::vector<std::shared_ptr<Attachment>> Attachments::all() {
  std::vector<std::shared_ptr<Attachment>> alive;
  for (const auto& one : attachments_) {
    if (auto attachment = one.lock()) alive.push_back(std::move(attachment));
  }
  return alive;
}

void Attachments::review(const std::function<void()>& done) {
  Join all_reviewed([&control = control_, done] { control.post(done); });
  for (const auto& one : all()) {
    one->review(admission_to(table_, one->exported(), right_needed_for(one->terms())),
                all_reviewed.add_part());
  }
  serve_waiters_soon();
}

void Attachments::report_sizes() {
  for (const auto& one : all()) one->report_size();
}

void Attachments::report_throttling() {
  for (const auto& one : all()) {
    if (one->exported().throttle->is_biting(control_.now())) one->tell(Attachment::News::throttled);
  }
}

void Attachments::renew_terms(const Volume& volume, const std::function<void()>& done) {
  Join all_told([&control = control_, done] { control.post(done); });
  for (const auto& one : all()) {
    if (one->exported().volume.get() == &volume && one->intent_.can_reopen)
      one->review({}, all_told.add_part());
  }
}

void Attachments::report_disks_out_of_reach() {
  for (const auto& one : all()) {
    if (one->exported().volume->is_out_of_reach()) one->tell(Attachment::News::out_of_reach);
  }
}

std::string Attachments::describe_users(const Export& exported, Names names) {
  std::size_t connections = 0;
  for (const auto& one : all()) {
    if (one->exported().is_same_or_successor(exported) ||
        (names == Names::all && one->exported().volume == exported.volume))
      connections += one->users();
  }
  Volume& volume = *exported.volume;
  const bool may_have_writers =
      names == Names::all || (!exported.read_only && !volume.is_served_elsewhere());
  for (const ClaimInfo& claim :
       may_have_writers ? volume.claims().holders() : std::vector<ClaimInfo>()) {
    if (claim.attached && connections == 0 && names == Names::own) continue;  // Under another name.
    return printable(fmt::format(
        "{} at {} {}", claim.claimant.hostname, claim.claimant.address,
        claim.attached || volume.is_served_elsewhere() ? "writes to it" : "is expected back"));
  }
  return connections == 0 ? "" : fmt::format("it is open on {} connection(s)", connections);
}

void Attachments::stop() {
  has_stopped_ = true;
  search_.stop(Error(ESHUTDOWN, "cannot open an export", "the daemon is stopping"));
  serve_waiters_soon();
}

}  // namespace farblk
