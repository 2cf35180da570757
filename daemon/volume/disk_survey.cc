#include "daemon/volume/disk_survey.h"

#include "block/sectors.h"
#include "core/log.h"
#include "core/net/uri.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/arbiter.h"
#include "storage/contents.h"

namespace farblk {
namespace {

// A disk with a block that cannot be read is still served: its clients will get that error.
Peek peek_into(const ManagedStorage& storage) {
  return [&storage](std::uint64_t offset, std::size_t length) -> std::string {
    try {
      return offset < storage.geometry().size ? storage.peek(offset, length) : "";
    } catch (const Error& error) {
      log::debug("{}", error.what());
      return "";
    }
  };
}

// The first four are where filesystems have superblocks, on a whole disk or in its first partition.
std::uint64_t checksum_of_samples(const ManagedStorage& storage, std::uint64_t size) {
  constexpr std::uint64_t kSample = 4096, kSpreadSamples = 12, kMiB = 1 << 20;
  std::vector<std::uint64_t> offsets{0, 64 << 10, kMiB, kMiB + (64 << 10)};
  for (std::uint64_t i = 1; i <= kSpreadSamples; ++i)
    offsets.push_back(size / (kSpreadSamples + 1) * i / kSample * kSample);
  std::string samples;
  for (const std::uint64_t offset : offsets) {
    if (offset < size) samples += storage.peek(offset, std::min(kSample, size - offset));
  }
  return crc64(bytes_of(samples));
}

Fingerprint present_fingerprint(const ManagedStorage& storage) {
  const std::uint64_t size = storage.geometry().size;
  auto [scope, stamp] = storage.write_stamp();
  return {size, checksum_of_samples(storage, size), std::move(scope), std::move(stamp)};
}

// Growing a file changes its stamp too, and so does moving it. Then the samples alone decide.
bool has_changed(const ManagedStorage& storage, const Fingerprint& left, const Fingerprint& found) {
  if (found.size != left.size) return checksum_of_samples(storage, left.size) != left.samples;
  return found.samples != left.samples ||
         (found.stamp_scope == left.stamp_scope && found.stamp != left.stamp);
}

bool notice_rewrite(const ManagedStorage& storage, const VolumeRequest& request,
                    VolumeNotes& notes) try {
  const auto left = std::exchange(notes.fingerprint, std::nullopt);
  if (!left) return false;
  const Fingerprint found = present_fingerprint(storage);
  if (found.stamp_scope.empty()) return false;  // It is behind an upstream now.
  const bool was_rewritten = has_changed(storage, *left, found);
  notes.fingerprint = found;
  if (was_rewritten) ++notes.rewrites;
  return was_rewritten;
} catch (const Error& error) {
  log::warning("cannot tell whether another program has written to {}: {}", request.target,
               error.what());
  return false;
}

std::string way_to_unpack(const Container& container, const std::string& target) {
  if (is_address(target)) return "import it again with 'qemu-img convert -O raw'";
  if (!container.unpack.empty()) return fmt::format("run '{} {}'", container.unpack, target);
  return fmt::format(
      "run 'qemu-img convert -f {0} -O raw {1} {1}.raw' and export the result, or put qemu-nbd in "
      "between",
      container.name, target);
}

void check_format(ManagedStorage& storage, const VolumeRequest& request,
                  bool may_be_a_guests_work) {
  const auto container = find_container(peek_into(storage), storage.geometry().size);
  if (!container) return;
  const std::string target = printable(request.target);
  const std::string fix =
      way_to_unpack(*container, target) + "; if it is a raw disk, add format=raw";
  if (may_be_a_guests_work) {
    log::warning("{} looks like a {} image, but is served raw as before; {}", target,
                 container->name, fix);
  } else if (storage.arbiter() == nullptr || !storage.arbiter()->look().record) {
    throw Error(
        EMEDIUMTYPE, "cannot export " + target,
        fmt::format("it is a {} image, which clients would misread and overwrite", container->name),
        fix);
  }
}

std::uint32_t sectors_for_new_disk(const ManagedStorage& storage) {
  if (const std::uint32_t size = sectors_of_gpt(peek_into(storage))) return size;
  return storage.image_file() ? kSectorUnit : sector_size(storage.geometry());
}

// Its clients were told the storage's block size of that day, which a reflink may have raised.
std::uint32_t sectors_for_disk_in_use(const ManagedStorage& storage) {
  const std::uint32_t present = sector_size(storage.geometry());
  const std::uint32_t unshared = std::max(storage.unshared_block_size(), kSectorUnit);
  if (present == unshared) return present;
  const std::uint32_t of_gpt = sectors_of_gpt(peek_into(storage));
  return (of_gpt != 0 ? of_gpt : sectors_of_mbr(peek_into(storage))) == present ? present
                                                                                : unshared;
}

void warn_of_hidden_partitions(const ManagedStorage& storage, const VolumeRequest& request,
                               std::uint32_t sector) {
  const std::uint32_t written_for = sectors_of_gpt(peek_into(storage));
  if (written_for == 0 || written_for == sector) return;
  log::warning(
      "{0} has a GPT for sectors of {1} bytes but is served with {2}, so clients will not find its "
      "partitions; export it with sector-size={1}",
      request.target, written_for, sector);
}

// Someone may have just made it or grown it. A failure here is that of the first flush too.
void settle_size(ManagedStorage& storage, VolumeNotes& notes) try {
  storage.settle();
  notes.settled_size = storage.geometry().size;
} catch (const Error& error) {
  log::warning("{}", error.what());
}

bool may_have_snapshots(ManagedStorage& storage) try {
  return !storage.find_snapshots().empty();
} catch (const Error&) {
  return true;
}

}  // namespace

DiskSurvey DiskSurvey::of(ManagedStorage& storage, const VolumeRequest& request,
                          const StoredVolume& stored, bool is_dry_run) {
  const std::optional<StateRecord>& record = stored.record;
  const bool is_of_this_disk = request.past.disk_id.empty() || request.past.disk_id == stored.id;
  const DiskPast past = is_of_this_disk ? request.past : DiskPast();
  DiskSurvey survey{.notes = record ? VolumeNotes::from(*record) : VolumeNotes()};
  VolumeNotes& notes = survey.notes;
  const bool is_ours = !storage.geometry().read_only && !is_dry_run;
  survey.was_rewritten = is_ours && notice_rewrite(storage, request, notes);

  const bool was_in_use = (record || past.was_exported) && !survey.was_rewritten;
  std::uint32_t sector = notes.sector_size != 0 ? notes.sector_size : past.sector_size;
  if (!request.is_raw && !(was_in_use && sector != 0)) check_format(storage, request, was_in_use);

  if (survey.was_rewritten && sectors_of_gpt(peek_into(storage)) != 0) sector = 0;
  if (request.sector_size != 0 || (storage.arbiter() != nullptr && !notes.placement.is_known())) {
    // All gateways must agree, so only their options count, and the record of a disk that has
    // moved.
    sector = request.sector_size != 0 ? request.sector_size : sector_size(storage.geometry());
  } else if (sector == 0) {
    sector = was_in_use ? sectors_for_disk_in_use(storage) : sectors_for_new_disk(storage);
  }
  warn_of_hidden_partitions(storage, request, sector);
  notes.sector_size = sector;
  if (request.sector_size != 0 || sector != sector_size(storage.geometry()))
    survey.imposed_sector_size = sector;

  if (is_ours && notes.settled_size != storage.geometry().size) settle_size(storage, notes);
  if (storage.arbiter() == nullptr) survey.space = storage.measure_space();
  return survey;
}

DiskFarewell DiskFarewell::of(ManagedStorage& storage, const VolumeNotes& notes,
                              bool may_forget) try {
  if (may_forget && !notes.placement.is_known() &&
      notes.sector_size == sectors_for_new_disk(storage) &&
      !find_container(peek_into(storage), storage.geometry().size) &&
      !may_have_snapshots(storage)) {
    return {.is_record_needless = true};
  }
  storage.settle();  // Or a power cut could set the stamp back.
  Fingerprint fingerprint = present_fingerprint(storage);
  if (fingerprint.stamp_scope.empty()) return {};
  return {.fingerprint = std::move(fingerprint)};
} catch (const Error& error) {
  log::warning("{}", error.what());
  return {};
}

}  // namespace farblk
