#include "storage/rbd/shared_object.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"

namespace farblk::rbd {
namespace {

// The older ones are on the blocklist for good, and only are not looked after.
constexpr std::size_t kMostDeposed = 32;

template <class Change>
void change_list(const SharedObject& object, const char* key, const Change& change) {
  while (true) {
    Values values = object.read();
    if (values.empty()) return;
    Addresses addresses = addresses_in(values[key]);
    change(addresses);
    const std::string list = list_of(addresses);
    if (list == values[key] || object.write_if(key, values[key], {{key, list}})) return;
  }
}

}  // namespace

void SharedObject::write(const Values& values) const {
  write_if(keys::kFormat, std::to_string(kSharedFormat), values);
}

void SharedObject::note_ended(const std::string& writer) const {
  change_list(*this, keys::kWriters, [&](Addresses& writers) { std::erase(writers, writer); });
}

void SharedObject::note_deposed(const std::string& address) const {
  change_list(*this, keys::kDeposed, [&](Addresses& deposed) {
    if (std::ranges::count(deposed, address) == 0) deposed.push_back(address);
    if (deposed.size() > kMostDeposed) deposed.erase(deposed.begin());
  });
  note_ended(address);
}

Addresses addresses_in(const std::string& list) {
  Addresses addresses;
  for (const std::string_view word : split(list, ' ')) {
    if (word.find('/') != std::string_view::npos && parse_number(nonce_of(word)).value_or(0) != 0)
      addresses.emplace_back(word);
  }
  return addresses;
}

std::string list_of(const Addresses& addresses) {
  return fmt::to_string(fmt::join(addresses, " "));
}

bool is_gateway(Values& record, const std::string& address) {
  const std::string known =
      record[keys::kOwners] + " " + record[keys::kWriters] + " " + record[keys::kDeposed];
  return std::ranges::count(split(known, ' '), nonce_of(address), nonce_of) != 0;
}

bool has_latest_term(Values& record, const std::string& address) {
  return record[keys::kOwners].starts_with(nonce_of(address) + " ");
}

}  // namespace farblk::rbd
