// The part of ClaimBook that reads and writes its record. Keys that came after the first release
// are optional, and are left out while they have their default.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"
#include "daemon/volume/claim_book.h"
#include "daemon/volume/kernel_claimant.h"

namespace farblk {
namespace {

constexpr const char* kSharingEnded = "ended";

// A farblk client counts its runs from 1, and its owner is random to the last byte.
bool is_kernel(const Claimant& claimant) {
  return claimant.run == 0 &&
         std::ranges::count(std::span(claimant.owner).last(4), std::byte{0}) == 4;
}

}  // namespace

void ClaimBook::store_in(StateRecord& record) const {
  record.set("generation", last_generation_);
  if (shared_generation_ != 0U) {
    record.set("shared-generation",
               shared_generation_ ? std::to_string(*shared_generation_) : kSharingEnded);
  }
  if (!dismissed_.empty()) record.set("dismissed", fmt::to_string(fmt::join(dismissed_, ",")));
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
    if (const auto mapping = writer.claimant.kernel_mapping)
      record.set(prefix + "mapping", mapping);
    if (writer.alone_at != 0) record.set(prefix + "alone-at", writer.alone_at);
    record.set(prefix + "held", holds(writer) ? 1 : 0);
    if (writer.is_flushed == holds(writer))
      record.set(prefix + "flushed", writer.is_flushed ? 1 : 0);
    if (writer.has_lost_writes) record.set(prefix + "lost", 1);
  }
  record.set("writers", count);
}

void ClaimBook::list_attached_in(StateRecord& record) const {
  std::vector<std::string> owners;
  for (const Writer& writer : writers_) {
    if (writer.ticket != 0) owners.push_back(to_hex(writer.claimant.owner));
  }
  if (!owners.empty()) record.set("attached", fmt::to_string(fmt::join(owners, ",")));
}

bool ClaimBook::lists_others_as_attached(const StateRecord& record, const Uuid& owner) {
  return record.has("attached") && record.text("attached") != to_hex(owner);
}

void ClaimBook::load(const StateRecord& record, TimePoint heard_at) {
  shared_generation_ = 0;
  writers_.clear();
  dismissed_.clear();
  last_generation_ = record.number("generation");
  if (record.has("shared-generation")) {
    const bool has_ended = record.text("shared-generation") == kSharingEnded;
    shared_generation_ =
        has_ended ? std::nullopt : std::optional(record.number("shared-generation"));
  }
  if (record.has("dismissed")) {
    for (const std::string_view word : split(record.text("dismissed"), ',')) {
      const auto mapping = parse_number(word);
      if (!mapping) record.reject("'dismissed' is not a list of numbers");
      dismissed_.push_back(*mapping);
    }
  }
  for (std::uint64_t index = 0; index < record.number("writers"); ++index) {
    const std::string prefix = fmt::format("writer.{}.", index);
    const bool held = record.number(prefix + "held") != 0;
    // Apart from the writer: g++ 12 destroys a nested aggregate twice if a later member throws.
    Claimant claimant{.owner = record.uuid(prefix + "owner"),
                      .run = record.number(prefix + "run"),
                      .hostname = record.text(prefix + "hostname"),
                      .address = record.text(prefix + "address"),
                      .session = record.text(prefix + "session")};
    if (record.has(prefix + "mapping")) claimant.kernel_mapping = record.number(prefix + "mapping");
    if (is_kernel(claimant)) claimant.owner = renew_kernel_owner(claimant.owner, claimant.session);
    writers_.push_back(
        {.claimant = std::move(claimant),
         .generation = record.number(prefix + "generation"),
         .alone_at = record.has(prefix + "alone-at") ? record.number(prefix + "alone-at") : 0,
         .is_flushed =
             record.has(prefix + "flushed") ? record.number(prefix + "flushed") != 0 : !held,
         .has_lost_writes = record.has(prefix + "lost"),
         .held_until = held ? heard_at + grace_ : TimePoint::min()});
  }
}

}  // namespace farblk
