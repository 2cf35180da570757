#include "vhost/guest_memory.h"

#include <algorithm>
#include <cstring>

#include "core/memory.h"

namespace farblk::vhost {

void GuestMemory::set_table(std::span<const MemoryRegion> regions, std::span<const Fd> files) {
  if (files.size() < regions.size()) violation("a memory region lacks its descriptor");
  std::vector<Mapped> table;
  for (const MemoryRegion& region : regions) {
    if (!fits(region.guest_address, region.size, UINT64_MAX) ||
        !fits(region.peer_address, region.size, UINT64_MAX)) {
      violation("a memory region runs past the highest address");
    }
    const auto overlaps = [&](const Mapped& other) {
      return region.guest_address < other.region.guest_address + other.region.size &&
             other.region.guest_address < region.guest_address + region.size;
    };
    if (std::ranges::any_of(table, overlaps)) violation("two memory regions overlap");
    auto file = std::make_unique<SharedFile>(
        files[table.size()], FilePart{region.size, region.file_offset}, "a memory region");
    table.push_back({region, std::move(file)});
  }
  table_ = std::move(table);
}

void GuestMemory::set_log(const Fd& file, const FilePart& part) {
  log_ = part.size == 0 ? nullptr : std::make_unique<SharedFile>(file, part, "the dirty log");
}

std::byte* GuestMemory::at_peer_address(std::uint64_t address, std::uint64_t size) const {
  for (const auto& [region, file] : table_) {
    const std::uint64_t offset = address - region.peer_address;
    if (fits(offset, size, region.size)) return file->bytes().data() + offset;
  }
  return nullptr;
}

// A range that is in one piece for the guest may span several regions.
template <class Visit>
bool GuestMemory::for_each_run(std::uint64_t address, std::uint64_t size, Visit visit) const {
  for (std::uint64_t done = 0; done < size;) {
    const std::uint64_t next = address + done;
    const auto found = std::ranges::find_if(table_, [next](const Mapped& mapped) {
      return next - mapped.region.guest_address < mapped.region.size;
    });
    if (found == table_.end()) return false;
    const Bytes rest = found->file->bytes().subspan(next - found->region.guest_address);
    const Bytes run = rest.first(std::min(rest.size(), size - done));
    visit(run, done);
    done += run.size();
  }
  return true;
}

bool GuestMemory::has(std::uint64_t address, std::uint64_t size) const {
  return for_each_run(address, size, [](Bytes, std::uint64_t) {});
}

bool GuestMemory::read(std::uint64_t address, Bytes into) const {
  return for_each_run(address, into.size(), [into](Bytes run, std::uint64_t done) {
    std::memcpy(&into[done], run.data(), run.size());
  });
}

bool GuestMemory::write(std::uint64_t address, ConstBytes data) const {
  const bool is_whole = for_each_run(address, data.size(), [data](Bytes run, std::uint64_t done) {
    std::memcpy(run.data(), &data[done], run.size());
  });
  log_write(address, data.size());
  return is_whole;
}

void GuestMemory::log_write(std::uint64_t address, std::uint64_t size) const {
  constexpr std::uint64_t kLogPage = 4096;
  if (!is_logging() || size == 0) return;
  const Bytes bits = log_->bytes();
  const std::uint64_t last = (address + size - 1) / kLogPage;
  for (std::uint64_t page = address / kLogPage; page <= last && page / 8 < bits.size(); ++page) {
    std::atomic_ref(reinterpret_cast<std::uint8_t&>(bits[page / 8])).fetch_or(1U << page % 8);
  }
}

bool GuestMemory::is_lost() const {
  return (log_ && log_->is_lost()) ||
         std::ranges::any_of(table_, [](const Mapped& mapped) { return mapped.file->is_lost(); });
}

}  // namespace farblk::vhost
