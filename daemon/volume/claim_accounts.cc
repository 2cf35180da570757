#include "daemon/volume/claim_accounts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"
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

// Keys that came after the first release are optional, and are left out while they have their
// default.
void ClaimAccounts::store_in(StateRecord& record, TimePoint now) const {
  record.set("generation", last_generation);
  if (rollbacks != 0) record.set("rollbacks", rollbacks);
  if (!rolling_back_to.empty()) record.set("rolling-back-to", rolling_back_to);
  if (shared_generation != 0U) {
    record.set("shared-generation",
               shared_generation ? std::to_string(*shared_generation) : kSharingEnded);
  }
  if (!dismissed.empty()) record.set("dismissed", fmt::to_string(fmt::join(dismissed, ",")));
  std::uint64_t count = 0;
  for (const Writer& writer : writers) {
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
    record.set(prefix + "held", writer.holds_at(now) ? 1 : 0);
    if (writer.is_flushed == writer.holds_at(now))
      record.set(prefix + "flushed", writer.is_flushed ? 1 : 0);
    if (writer.has_lost_writes) record.set(prefix + "lost", 1);
    if (writer.has_given_up) record.set(prefix + "gone", 1);
  }
  record.set("writers", count);
  hosts.store_in(record);
}

void ClaimAccounts::list_attached_in(StateRecord& record) const {
  std::vector<std::string> owners;
  for (const Writer& writer : writers) {
    if (writer.ticket != 0) owners.push_back(to_hex(writer.claimant.owner));
  }
  if (!owners.empty()) record.set("attached", fmt::to_string(fmt::join(owners, ",")));
}

bool ClaimAccounts::lists_others_as_attached(const StateRecord& record, const Uuid& owner) {
  return record.has("attached") && record.text("attached") != to_hex(owner);
}

ClaimAccounts ClaimAccounts::from(const StateRecord& record, TimePoint end_of_grace) {
  ClaimAccounts accounts;
  accounts.last_generation = record.number("generation");
  if (record.has("shared-generation")) {
    const bool has_ended = record.text("shared-generation") == kSharingEnded;
    accounts.shared_generation =
        has_ended ? std::nullopt : std::optional(record.number("shared-generation"));
  }
  if (record.has("rollbacks")) accounts.rollbacks = record.number("rollbacks");
  if (record.has("rolling-back-to")) accounts.rolling_back_to = record.text("rolling-back-to");
  if (record.has("dismissed")) {
    for (const std::string_view word : split(record.text("dismissed"), ',')) {
      const auto mapping = parse_number(word);
      if (!mapping) record.reject("'dismissed' is not a list of numbers");
      accounts.dismissed.push_back(*mapping);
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
    accounts.writers.push_back(
        {.claimant = std::move(claimant),
         .generation = record.number(prefix + "generation"),
         .alone_at = record.has(prefix + "alone-at") ? record.number(prefix + "alone-at") : 0,
         .is_flushed =
             record.has(prefix + "flushed") ? record.number(prefix + "flushed") != 0 : !held,
         .has_lost_writes = record.has(prefix + "lost"),
         .has_given_up = record.has(prefix + "gone"),
         .held_until = held ? end_of_grace : TimePoint::min()});
  }
  accounts.hosts = HostBook::from(record);
  accounts.may_have_sharers_away = accounts.shared_generation.has_value();
  return accounts;
}

}  // namespace farblk
