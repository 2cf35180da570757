#include "daemon/volume/host_book.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/expectation.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::array<std::string_view, 3> kBarNames{"", "overtaken", "lost-writes"};
constexpr std::size_t kMostHosts = 256;  // Whoever may write can make up any number of names.
constexpr std::size_t kMostPathsOfHost = 16;

}  // namespace

std::string_view name_of(HostBook::Bar bar) { return kBarNames.at(static_cast<std::size_t>(bar)); }

HostBook HostBook::from(const StateRecord& record) {
  HostBook book;
  for (std::uint64_t index = 0; record.has("hosts") && index < record.number("hosts"); ++index) {
    const std::string prefix = fmt::format("host.{}.", index);
    const auto* bar = std::ranges::find(kBarNames, record.text(prefix + "bar"));
    if (bar == kBarNames.end()) record.reject("a host is barred for an unknown reason");
    Host& host = book.hosts_.emplace_back();
    host.owner = record.uuid(prefix + "owner");
    host.name = record.text(prefix + "name");
    host.address = record.text(prefix + "address");
    host.has_written = record.number(prefix + "written") != 0;
    host.has_unflushed_writes = record.number(prefix + "unflushed") != 0;
    for (const std::string_view path : split(record.text(prefix + "paths"), ' ')) {
      if (!path.empty()) host.paths.emplace_back(path);
    }
    host.bar = static_cast<Bar>(bar - kBarNames.begin());
  }
  return book;
}

void HostBook::store_in(StateRecord& record) const {
  std::uint64_t count = 0;
  for (const Host& host : hosts_) {
    const std::string prefix = fmt::format("host.{}.", count++);
    record.set(prefix + "owner", to_hex(host.owner));
    record.set(prefix + "name", host.name);
    record.set(prefix + "address", host.address);
    record.set(prefix + "written", host.has_written ? 1 : 0);
    record.set(prefix + "unflushed", host.has_unflushed_writes ? 1 : 0);
    record.set(prefix + "paths", fmt::to_string(fmt::join(host.paths, " ")));
    record.set(prefix + "bar", std::string(name_of(host.bar)));
  }
  if (count != 0) record.set("hosts", count);
}

const HostBook::Host* HostBook::find(const Uuid& owner) const {
  const auto found = std::ranges::find(hosts_, owner, &Host::owner);
  return found == hosts_.end() ? nullptr : &*found;
}

std::optional<Denial> HostBook::objection_to_attaching(const Uuid& owner) const {
  const Host* host = find(owner);
  return host != nullptr && host->has_written ? objection_to_writing(owner) : std::nullopt;
}

std::optional<Denial> HostBook::objection_to_writing(const Uuid& owner) const {
  const Host* host = find(owner);
  if (host == nullptr) {
    if (std::cmp_less(std::ranges::count(hosts_, true, &Host::has_written), kMostHosts))
      return std::nullopt;
    return Denial{
        Denial::Kind::try_again,
        fmt::format("{} hosts have written to it and not disconnected; see 'farblk export accept'",
                    kMostHosts)};
  }
  if (host->bar == Bar::none) return std::nullopt;
  // An operator may well let this one go on, so it should keep trying.
  if (host->bar == Bar::lost_writes) {
    return Denial{Denial::Kind::try_again,
                  fmt::format("{}; see 'farblk export accept'", kWritesMayBeLost)};
  }
  return Denial{Denial::Kind::cannot_resume,
                "the disk has had another writer while this host was away, or its claim was "
                "released; see 'farblk export accept'"};
}

void HostBook::enter(const Host& host) {
  if (Host* known = find_to_change(host.owner)) {
    known->has_written |= host.has_written;
    for (const std::string& path : host.paths) {
      if (known->paths.size() < kMostPathsOfHost && std::ranges::count(known->paths, path) == 0)
        known->paths.push_back(path);
    }
    return;
  }
  const auto least_at_risk = std::ranges::find(hosts_, false, &Host::has_written);
  if (hosts_.size() >= kMostHosts && least_at_risk != hosts_.end()) hosts_.erase(least_at_risk);
  hosts_.push_back(host);
}

void HostBook::remove_path(const Uuid& owner, const std::string& path) {
  if (Host* host = find_to_change(owner)) std::erase(host->paths, path);
}

void HostBook::forget(const Uuid& owner) {
  std::erase_if(hosts_, [&](const Host& host) { return host.owner == owner; });
}

std::uint64_t HostBook::note_writes(const Uuid& owner) {
  Host* host = find_to_change(owner);
  if (host == nullptr) return 0;
  host->has_unflushed_writes = true;
  return ++host->marks;
}

void HostBook::note_flush(const Uuid& owner, std::uint64_t mark) {
  if (Host* host = find_to_change(owner); host != nullptr && host->marks == mark)
    host->has_unflushed_writes = false;
}

void HostBook::note_clean_disk() {
  for (Host& host : hosts_) host.has_unflushed_writes = false;
}

void HostBook::note_loss_of_cache() {
  for (Host& host : hosts_) {
    if (std::exchange(host.has_unflushed_writes, false) && host.bar == Bar::none)
      host.bar = Bar::lost_writes;
  }
}

void HostBook::overtake(const Uuid& owner) {
  if (Host* host = find_to_change(owner)) host->bar = Bar::overtaken;
}

void HostBook::overtake_absent(const HostSeats& present, const Uuid& newcomer) {
  for (Host& host : hosts_) {
    if (host.owner != newcomer && std::ranges::count(present, host.owner, &HostSeat::owner) == 0)
      host.bar = Bar::overtaken;
  }
}

void HostBook::overtake_writers() {
  for (Host& host : hosts_) {
    if (host.has_written) host.bar = Bar::overtaken;
  }
}

// One that has only lost writes is still the disk's writer, and must be remembered as that.
std::size_t HostBook::accept(const std::string& name) {
  const auto is_meant = [&](const Host& host) { return name.empty() || host.name == name; };
  std::size_t count = std::erase_if(
      hosts_, [&](const Host& host) { return is_meant(host) && host.bar == Bar::overtaken; });
  for (Host& host : hosts_) {
    if (is_meant(host) && std::exchange(host.bar, Bar::none) != Bar::none) ++count;
  }
  return count;
}

}  // namespace farblk
