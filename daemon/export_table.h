// The exports on offer and who may use them.
#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "daemon/export.h"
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

  // Gets the contents, or the reason for failure.
  using Prepared = std::function<void(Contents, const Error*)>;

  ExportTable(EventLoop& control, VolumeSet& volumes);

  // Opens what is new in the settings, and keeps what is unchanged. Nobody sees the result before
  // install(). A later call takes the place of an unfinished one, whose `done` never runs.
  void prepare(const std::vector<ExportSpec>& specs, const std::optional<ExportSpec>& search_path,
               Duration patience, Prepared done);
  void cancel_preparing() { preparation_.reset(); }
  // The same for a start: runs the loop until it has finished, and throws if it failed.
  Contents prepare_now(const std::vector<ExportSpec>& specs,
                       const std::optional<ExportSpec>& search_path, Duration patience);
  // Also keeps the exports that came by the control socket.
  void install(Contents contents);
  void add(const ExportSpec& spec, const Done& done);
  void remove(const std::string& name);  // Throws.
  // For the end: lets go of every volume, and has all who ask try again later.
  void withdraw_all();
  // Forgets the exports under the search path that nobody has open or holds.
  void forget_unused();

  std::vector<Entry> entries() const;
  std::size_t size() const { return contents_.named.size() + found_.size(); }
  // Whether anything is offered to whoever asks.
  bool has_unrestricted_export() const;

  void find(const std::string& name, const Peer& peer, const std::string& session_name,
            Found found) override;
  std::vector<std::shared_ptr<const Export>> list(const Peer& peer) override;
  bool allows(const Export& offer, const Peer& peer) override;

 private:
  struct Preparation;
  struct Search {
    ExportSpec search_path;  // As it was when the search began.
    ExportSpec spec;
    Peer peer;
    Found found;
    std::shared_ptr<Source> source;
  };
  using SearchRef = std::list<Search>::iterator;

  void open_entry(const ExportSpec& spec, Origin origin, Duration patience,
                  const std::function<void(Entry, const Error*)>& done);
  void prepare_next();
  void finish_preparing(const Error* error);
  void open_found(SearchRef search);
  void add_found(SearchRef search, std::shared_ptr<Volume> volume);
  bool answer_if_named(SearchRef search);
  void finish_search(SearchRef search, std::shared_ptr<const Export> offer,
                     const Error* error = nullptr);
  const Entry* named_entry_for(const Volume* volume, const Peer* peer = nullptr) const;

  EventLoop& control_;
  VolumeSet& volumes_;
  mutable std::mutex mutex_;  // Held by other threads to read, and by the control thread to write.
  Contents contents_;
  std::vector<Entry> found_;  // Under the search path.
  bool is_withdrawn_ = false;
  std::shared_ptr<Preparation> preparation_;
  std::list<Search> searches_;
  // Apart, so that a search path that hangs cannot keep the operator from changing the exports.
  Offloader for_operator_, for_searches_;
};

// How long a change to a running daemon waits for the lock on a disk. An operator is waiting too.
inline constexpr std::chrono::milliseconds kLivePatience{100};

}  // namespace farblk
