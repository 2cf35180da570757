#include "nbd/parked_connection.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <map>

#include "block/filters/change_marker.h"
#include "core/process/state_file.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk::nbd {
namespace {

constexpr std::uint64_t kHandoverFormat = 1;
constexpr std::string_view kCannotTakeUp =
    "cannot go on with the NBD clients from before the restart";

// Before each connection's record, unread bytes and unsent bytes, which the checksum covers.
struct DescriptionHeader {
  Be32 format, checksum;
  Be64 record_size, unread_size, unsent_size;
};

void describe(const Negotiation::Progress& progress, StateRecord& record) {
  if (progress.client_flags) record.set("client-flags", *progress.client_flags);
  if (progress.context_export) record.set("context-export", *progress.context_export);
  record.set("structured-replies", progress.structured_replies ? 1 : 0);
}

void describe(const Agreement& agreement, StateRecord& record) {
  const Expectation& expected = agreement.keepsake.expected;
  record.set("address", agreement.peer.address);
  record.set("on-this-machine", agreement.peer.is_on_this_machine ? 1 : 0);
  record.set("user", agreement.peer.user);
  record.set("export", agreement.export_name);
  record.set("structured-replies", agreement.features.structured_replies ? 1 : 0);
  record.set("block-status", agreement.features.block_status ? 1 : 0);
  // Not their names, which may be those of other snapshots by then. So the successor calls all
  // dirty.
  if (agreement.features.bitmaps != 0) record.set("bitmaps", agreement.features.bitmaps);
  record.set("block-size", agreement.block_size);
  record.set("disk", expected.disk_id);
  record.set("size", expected.size);
  record.set("writable", expected.was_writable ? 1 : 0);
  record.set("unflushed", expected.has_unflushed_writes ? 1 : 0);
  record.set("cache-epoch", to_hex(expected.cache_epoch));
  record.set("generation", expected.generation);
  if (agreement.keepsake.owner) record.set("owner", to_hex(*agreement.keepsake.owner));
}

Negotiation::Progress progress_in(const StateRecord& record) {
  Negotiation::Progress progress{.structured_replies = record.number("structured-replies") != 0};
  if (record.has("client-flags")) progress.client_flags = record.number("client-flags");
  if (record.has("context-export")) progress.context_export = record.text("context-export");
  return progress;
}

Agreement agreement_in(const StateRecord& record) {
  Agreement agreement;
  Expectation& expected = agreement.keepsake.expected;
  agreement.peer.address = record.text("address");
  agreement.peer.is_on_this_machine = record.number("on-this-machine") != 0;
  agreement.peer.user = record.number("user");
  agreement.export_name = record.text("export");
  agreement.features.structured_replies = record.number("structured-replies") != 0;
  agreement.features.block_status = record.number("block-status") != 0;
  if (record.has("bitmaps"))
    agreement.features.bitmaps =
        std::min<std::uint64_t>(record.number("bitmaps"), kMostComparisons);
  agreement.block_size = record.number("block-size");
  expected.disk_id = record.text("disk");
  expected.size = record.number("size");
  expected.was_writable = record.number("writable") != 0;
  expected.has_unflushed_writes = record.number("unflushed") != 0;
  expected.cache_epoch = record.uuid("cache-epoch");
  expected.generation = record.number("generation");
  if (record.has("owner")) agreement.keepsake.owner = record.uuid("owner");
  return agreement;
}

[[noreturn]] void reject_description() {
  throw Error(EBADMSG, kCannotTakeUp, "their description is damaged");
}

ConstBytes cut_off(ConstBytes& rest, std::uint64_t count) {
  if (count > rest.size()) reject_description();
  return std::exchange(rest, rest.subspan(count)).first(count);
}

void read_description(ConstBytes& rest, Descriptions& descriptions) {
  const auto header = from_wire<DescriptionHeader>(cut_off(rest, sizeof(DescriptionHeader)));
  if (header.format != kHandoverFormat) {
    throw Error(EPROTO, kCannotTakeUp,
                fmt::format("their description has format {}, and this release reads {}",
                            header.format.value(), kHandoverFormat));
  }
  const ConstBytes text = cut_off(rest, header.record_size);
  const ConstBytes unread = cut_off(rest, header.unread_size);
  const ConstBytes unsent = cut_off(rest, header.unsent_size);
  if (header.checksum != crc32c(unsent, crc32c(unread))) reject_description();
  try {
    const auto record = StateRecord::parse(text_of(text), {});
    auto& [inode, parked] = descriptions.emplace_back();
    inode = record.number("socket");
    parked.connection.unread.assign(unread.begin(), unread.end());
    parked.connection.unsent.assign(unsent.begin(), unsent.end());
    parked.stage = progress_in(record);
    if (record.has("export")) parked.stage = agreement_in(record);
  } catch (const Error&) {
    reject_description();  // Its own message is for a file on a disk.
  }
}

struct stat status_of_kept(const Fd& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw Error(errno, "cannot look at a socket");
  return status;
}

}  // namespace

std::string encode_descriptions(const Descriptions& descriptions) {
  std::string all;
  for (const auto& [inode, parked] : descriptions) {
    StateRecord record;
    record.set("socket", inode);
    std::visit([&](const auto& stage) { describe(stage, record); }, parked.stage);
    const std::string text = record.serialize();
    const ConstBytes unread = parked.connection.unread, unsent = parked.connection.unsent;
    const DescriptionHeader header{kHandoverFormat, crc32c(unsent, crc32c(unread)), text.size(),
                                   unread.size(), unsent.size()};
    for (const ConstBytes part : {as_wire(header), bytes_of(text), unread, unsent})
      all += text_of(part);
  }
  return all;
}

Descriptions decode_descriptions(std::string_view text) {
  Descriptions descriptions;
  for (ConstBytes rest = bytes_of(text); !rest.empty();) read_description(rest, descriptions);
  return descriptions;
}

std::vector<Fd> pack(std::vector<ParkedConnection> connections) {
  std::vector<Fd> files;
  const int notes = files.emplace_back(memfd_create("farblk-nbd", MFD_CLOEXEC)).get();
  for (ParkedConnection& parked : connections) {
    Descriptions one;  // So that only one connection's bytes are in memory twice.
    const Fd& socket = files.emplace_back(std::move(parked.connection.socket));
    one.emplace_back(status_of_kept(socket).st_ino, std::move(parked));
    if (!write_all(notes, encode_descriptions(one)))
      throw Error(errno, "cannot describe the NBD clients for the next start");
  }
  return files;
}

std::vector<ParkedConnection> unpack(std::vector<Fd> files) {
  std::map<std::uint64_t, Fd> sockets;
  std::string text;
  for (Fd& file : files) {
    const struct stat status = status_of_kept(file);
    if (S_ISSOCK(status.st_mode)) {
      sockets[status.st_ino] = std::move(file);
    } else if (status.st_size != 0) {
      text.resize(status.st_size);
      const int error = read_exactly(file.get(), std::as_writable_bytes(std::span(text)), 0);
      if (ftruncate(file.get(), 0) != 0 || error != 0)
        throw Error(error != 0 ? error : errno, kCannotTakeUp);
    }
  }
  std::vector<ParkedConnection> connections;
  for (auto& [inode, parked] : decode_descriptions(text)) {
    parked.connection.socket = std::move(sockets[inode]);
    connections.push_back(std::move(parked));
  }
  // systemd drops what does not fit into its store.
  std::erase_if(connections, [](const ParkedConnection& one) { return !one.connection.socket; });
  std::ranges::stable_partition(connections, [](const ParkedConnection& one) {
    const auto* agreement = std::get_if<Agreement>(&one.stage);
    return agreement != nullptr && agreement->keepsake.owner;
  });
  return connections;
}

}  // namespace farblk::nbd
