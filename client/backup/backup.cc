#include "client/backup/backup.h"

#include <fcntl.h>

#include <algorithm>

#include "block/call.h"
#include "client/remote/errands.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr Duration kProgressTick = std::chrono::milliseconds(100);
constexpr std::size_t kMostExtents = 16 << 20;  // A server must not be able to fill our memory.

std::vector<DiskCopy::Part> plan_of(const std::vector<Extent>& extents, bool only_changes,
                                    bool is_blank) {
  std::vector<DiskCopy::Part> parts;
  std::uint64_t offset = 0;
  for (const Extent& extent : extents) {
    const ByteRange range{std::exchange(offset, offset + extent.length), extent.length};
    if (only_changes && extent.unchanged != 0) continue;
    if (!parts.empty() && parts.back().range.end() == range.offset &&
        parts.back().is_zero == extent.zero) {
      parts.back().range.length += range.length;
    } else {
      parts.push_back({range, extent.zero, is_blank});
    }
  }
  return parts;
}

}  // namespace

Backup::Backup(SystemLoop& loop, BackupFile& file, Request request, const bool& interrupted)
    : loop_(loop),
      file_(file),
      request_(std::move(request)),
      interrupted_(interrupted),
      volume_(loop,
              {.name = "backup",
               .export_name = request_.snapshot,
               .mode = AccessMode::read_only,
               .session = request_.session,
               .replay = {.memory = 0, .idle_flush = {}},
               .baseline_id = file.label().snapshot_id,
               .evidence = Evidence::for_new_run(std::nullopt, loop.random_uuid())},
              [&loop](const ClientOptions& own) {
                return std::make_shared<Uplink>(loop, own, DiskCopy::kBufferSize);
              }),
      disk_(volume_.open_ungated(loop)) {}

std::string Backup::action() const { return "cannot back up " + printable(request_.snapshot); }

Backup::Outcome Backup::run() {
  await_first_open(loop_, volume_, request_.snapshot, interrupted_);
  const std::string id = volume_.first_queue().evidence().disk_id;
  if (id.empty())
    throw Error(EOPNOTSUPP, action(), "the server is a Linux kernel, which has no snapshots");
  size_ = disk_->geometry().size;

  const std::vector<Extent> extents = fetch_extents();
  const bool has_common_data =
      std::ranges::any_of(extents, [](const Extent& one) { return one.unchanged != 0; });
  // Only a snapshot is its own baseline. Any other disk keeps its id while it changes.
  const bool is_held = id == file_.label().snapshot_id && volume_.first_queue().has_baseline();
  const bool is_same_disk = volume_.first_queue().has_baseline() ||
                            file_.last_snapshot().starts_with(
                                request_.snapshot.substr(0, request_.snapshot.rfind('@') + 1));
  Outcome outcome{.has_changed = !is_held, .size = size_};
  if (outcome.has_changed) {
    outcome.why_in_full = why_in_full(has_common_data);
    const bool is_in_full = !outcome.why_in_full.empty();
    if (is_in_full)
      log::info("copying all of {}, since {}", request_.snapshot, outcome.why_in_full);
    const Plan plan = plan_of(extents, !is_in_full, is_in_full);
    if (is_in_full || !plan.empty() || size_ != file_.size()) {
      prepare_draft(!is_in_full);
      outcome.read_bytes = transfer(plan, FileDisk::Mode::write);
      aside("syncing", [this](const std::stop_token&) { file_.sync_draft(); });
    }
  }
  if (request_.verifies) verify(extents);

  bool is_closed = false;
  volume_.close(false, [&](int) { is_closed = true; });
  loop_.run_until([&] { return is_closed; }, std::chrono::seconds(2));
  if (outcome.has_changed) outcome.kept_as = file_.commit({id, request_.snapshot}, is_same_disk);
  return outcome;
}

std::string Backup::why_in_full(bool has_common_data) const {
  if (!file_.doubt().empty()) return file_.doubt();
  const std::string held = printable(file_.label().snapshot_name);
  if (has_common_data) return "";
  if (volume_.first_queue().has_baseline())
    return fmt::format("the server finds nothing in common with {}, which the file holds", held);
  return fmt::format(
      "the file holds {}, and the server has no such snapshot of this disk to compare with", held);
}

std::vector<Extent> Backup::fetch_extents() {
  std::vector<Extent> extents;
  Call call;
  for (std::uint64_t offset = 0; offset < size_;) {
    if (extents.size() >= kMostExtents) {
      extents.push_back({.length = size_ - offset});  // As if it were all changed data.
      break;
    }
    call.find_extents(*disk_, {offset, size_ - offset}, [] {});
    await([&] { return !call.is_running(); },
          [&] { request_.progress("looking for data", offset, size_ - offset); }, [] {});
    if (call.error != 0) fail_to_read(call.error);
    for (const Extent& extent : call.extents) offset += extents.emplace_back(extent).length;
    request_.progress("looking for data", offset, size_ - offset);
  }
  return extents;
}

void Backup::prepare_draft(bool keeps_data) {
  aside("copying the last backup", [this, keeps_data](const std::stop_token& stop) {
    file_.begin_draft(size_);
    if (keeps_data) file_.copy_into_draft(stop);
    file_.size_draft();
  });
}

std::uint64_t Backup::transfer(const Plan& plan, FileDisk::Mode mode) {
  FileDisk target(loop_, file_.newest(), size_, mode);
  DiskCopy copy(*disk_, target, false, [] {});
  for (const DiskCopy::Part& part : plan) copy.add(part);
  const auto on_tick = [&] {
    if (copy.failure()) volume_.drop_requests();  // They may be waiting for the network.
    request_.progress(mode == FileDisk::Mode::write ? "copying" : "verifying", copy.bytes_copied(),
                      copy.bytes_left());
  };
  await([&] { return copy.is_idle(); }, on_tick, [&] { copy.cancel(); });

  const auto failure = copy.failure();
  if (!failure) return copy.bytes_copied();
  if (!failure->is_of_target) fail_to_read(failure->error);
  if (failure->error != FileDisk::kDiffers)
    throw Error(failure->error, "cannot back up to " + printable(file_.path()), {},
                "it stays as it was");
  file_.remove_label();
  throw Error(EIO, fmt::format("the backup of {} is wrong", printable(request_.snapshot)),
              fmt::format("it differs near byte {}", target.first_difference()),
              "check the disk that it is on, and run this again, which then copies all");
}

void Backup::verify(const std::vector<Extent>& extents) {
  posix_fadvise(file_.newest().get(), 0, 0,
                POSIX_FADV_DONTNEED);  // It is the disk that has to be right.
  transfer(plan_of(extents, false, false), FileDisk::Mode::compare);
}

// The loop must go on meanwhile, or the server would give the session up.
void Backup::aside(std::string_view activity,
                   const std::function<void(const std::stop_token&)>& work) {
  Offloader helper(loop_, 1);
  std::stop_source stop;
  std::optional<Error> failure;
  helper.offload([&] { work(stop.get_token()); },
                 [&](const Error* error) {
                   if (error != nullptr) failure = *error;
                 });
  await([&] { return helper.is_idle(); }, [&] { request_.progress(activity, 0, 0); },
        [&] { stop.request_stop(); });
  if (failure) throw Error(*failure);
}

// It returns or throws only once the work has ended, since that refers to the caller's memory.
void Backup::await(const std::function<bool()>& is_done, const std::function<void()>& on_tick,
                   const std::function<void()>& cancel) {
  while (!loop_.run_until(is_done, kProgressTick)) {
    on_tick();
    if (!interrupted_) continue;
    cancel();
    volume_.drop_requests();
  }
  if (interrupted_) throw Error(ECANCELED, action(), "interrupted", "the file stays as it was");
}

void Backup::fail_to_read(int error) const {
  const FirstQueue& queue = volume_.first_queue();
  std::string why = "the server cannot read it: " + errno_text(error);
  if (!volume_.is_reachable()) why = "the server is out of reach, or has deleted the snapshot";
  if (queue.is_blocked()) why = "another snapshot has taken its name";
  throw Error(error, action(), why, "the file stays as it was");
}

}  // namespace farblk
