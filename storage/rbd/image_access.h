// One daemon's connections to an RBD image, and its terms as the image's gateway.
//
// Each term gets a new client, which the next term's gateway blocklists. Outside a term, reads go
// through a client that never has the lock. So it is never blocklisted and trusts no cached object
// map, and what it reads is fresh whoever writes.
#pragma once

#include <mutex>

#include "storage/arbiter.h"
#include "storage/rbd/blocklist.h"
#include "storage/rbd/term.h"

namespace farblk::rbd {

// Making and destroying it may block.
class ImageAccess final : public Arbiter {
 public:
  explicit ImageAccess(Address address);
  virtual ~ImageAccess() = default;

  // These do not block, and are for any thread. A connection's last reference is ours.
  const Address& address() const { return address_; }
  const std::string& disk_id() const { return disk_id_; }
  std::shared_ptr<Connection> reader() const;       // Null if the image has gone.
  std::shared_ptr<Connection> writer() const;       // Null outside a term.
  std::shared_ptr<Connection> for_reading() const;  // Null if the image has gone.
  void note_answer() { ++completions_; }
  std::string problem() const;

  // After a shrink, it does not grow before show_growth(): every client must hear of the loss.
  std::uint64_t size() const { return size_; }
  void show_growth();
  void accept_shrink();

  // These are for any helper thread.
  void follow_image();  // Notices a resize, or that it has gone.
  // Tells whether the reads through `used` that have ended were of the image, as far as size()
  // goes. If not, they are to be repeated. Throws if that would not help.
  bool confirm_reads(Connection& used);
  static void check_writable(const Connection& connection, const Address& address);

  Standing look() override;
  bool begin_term(std::uint64_t version) override;
  bool fence_others() override;
  bool beat() override;
  bool save(const StateRecord& record) override;
  void end_term() override;
  std::uint64_t completions() const override { return completions_; }

 private:
  std::string name() const;
  std::string action(std::string_view verb) const;
  void replace(std::shared_ptr<Connection>& place, std::shared_ptr<Connection> successor);
  void close_unused();
  void note_size(std::uint64_t size);
  bool is_current(const Connection& connection) const;
  bool has_its_name() const;
  void renew_reader();
  bool confirm_writer(Connection& connection);
  void refuse_reads_if_bypassed(Connection& connection) const;
  Values read_record(const Connection& connection);

  const Address address_;
  std::string disk_id_, image_id_;
  std::atomic<std::uint64_t> size_ = 0, completions_ = 0;

  mutable std::mutex mutex_;  // Never held across a call to Ceph.
  std::shared_ptr<Connection> reader_, writer_;
  std::vector<std::shared_ptr<Connection>> replaced_;  // Until their requests have ended.
  std::uint64_t latest_size_ = 0, size_before_shrink_ = 0;
  bool holds_growth_back_ = false;

  std::mutex following_;            // Also keeps an older size from being noted after a newer one.
  std::shared_ptr<Client> client_;  // The reader's. Null after it was shut out.

  std::optional<Term> term_;
  std::uint64_t beats_ = 0;
  BlocklistKeeper blocklist_;
};

}  // namespace farblk::rbd
