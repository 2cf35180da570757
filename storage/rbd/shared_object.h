// The object in which the gateways of an image keep their record. docs/internals/formats.md has its
// format.
#pragma once

#include "storage/rbd/connection.h"

namespace farblk::rbd {

namespace keys {
inline constexpr const char* kFormat = "format";
inline constexpr const char* kVersion = "version";
inline constexpr const char* kBeats = "beats";
inline constexpr const char* kGateway = "gateway";
inline constexpr const char* kOwners = "lock-owners";
inline constexpr const char* kRecord = "claims";
inline constexpr const char* kWriters = "writers";
inline constexpr const char* kDeposed = "deposed";
inline constexpr const char* kSeal = "seal";
inline constexpr const char* kSealedOwners = "sealed-owners";
inline constexpr const char* kBypassed = "bypassed";
}  // namespace keys

inline constexpr std::uint64_t kSharedFormat = 1;

using Addresses = std::vector<std::string>;

// Each call may block, and throws what the library does. A missing key counts as empty.
class SharedObject {
 public:
  SharedObject(std::shared_ptr<Client> client, const std::string& image_id)
      : client_(std::move(client)), name_("farblk_claims." + image_id) {}

  const std::string& name() const { return name_; }
  Client& client() const { return *client_; }

  Values read() const { return client_->read_values(name_); }
  // In one step. Returns whether `key` had that value.
  bool write_if(const std::string& key, const std::string& expected, const Values& values) const {
    return client_->write_values(name_, key, expected, values);
  }
  void write(const Values& values) const;  // Unless the object has been removed.

  void note_ended(const std::string& writer) const;     // It has no write under way, nor will have.
  void note_deposed(const std::string& address) const;  // It must stay on the blocklist.

 private:
  std::shared_ptr<Client> client_;
  std::string name_;
};

// Leaves out all but the addresses of single clients: any other would blocklist a whole host.
Addresses addresses_in(const std::string& list);
std::string list_of(const Addresses& addresses);
// Whether the record knows the client as that of a term, present or past.
bool is_gateway(Values& record, const std::string& address);
bool has_latest_term(Values& record, const std::string& address);

}  // namespace farblk::rbd
