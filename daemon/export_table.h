// The exports on offer and who may use them.
#pragma once

#include <mutex>
#include <optional>

#include "daemon/volume/volume_set.h"

namespace farblk {

// Control thread only, except for list() and allows().
class ExportTable final : public ExportCatalog {
 public:
  enum class Origin : std::uint8_t { settings, control_socket, search_path };
  struct Entry {
    ExportSpec spec;
    std::shared_ptr<const Export> offer;
    Origin origin = Origin::settings;
  };
  struct Contents {
    std::map<std::string, Entry> named;
    std::optional<ExportSpec> search_path;
  };

  explicit ExportTable(VolumeSet& volumes) : volumes_(volumes) {}

  // Opens what is new in the settings, and keeps what is unchanged or came by the control socket.
  // May throw, and nobody sees the result before install().
  Contents prepare(const std::vector<ExportSpec>& specs,
                   const std::optional<ExportSpec>& search_path, Duration patience);
  void install(Contents contents);
  // Both throw.
  void add(const ExportSpec& spec);
  void remove(const std::string& name);
  // Forgets the exports under the search path that nobody has open or holds.
  void forget_unused();

  std::vector<Entry> entries() const;
  std::size_t size() const { return contents_.named.size() + found_.size(); }
  // Whether anything is offered to whoever asks.
  bool has_unrestricted_export() const;

  std::shared_ptr<const Export> find(const std::string& name, const Peer& peer,
                                     const std::string& session_name) override;
  std::vector<std::shared_ptr<const Export>> list(const Peer& peer) override;
  bool allows(const Export& offer, const Peer& peer) override;

 private:
  Entry open_entry(const ExportSpec& spec, Origin origin, Duration patience);
  std::shared_ptr<const Export> search(const std::string& name, const Peer& peer,
                                       const std::string& session_name);
  std::shared_ptr<Volume> open_found(const Target& target, ExportSpec& spec);
  const Entry* named_entry_for(const Volume* volume, const Peer* peer = nullptr) const;

  VolumeSet& volumes_;
  mutable std::mutex mutex_;  // Held by other threads to read, and by the control thread to write.
  Contents contents_;
  std::vector<Entry> found_;  // Under the search path.
};

// For changes while the daemon serves, whose control thread must not wait long for a lock.
inline constexpr std::chrono::milliseconds kLivePatience{100};

}  // namespace farblk
