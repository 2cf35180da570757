// One daemon's connections to an RBD image, and its terms as the image's gateway.
//
// Reads go through a client that never has the lock. So it is never blocklisted and trusts no
// cached object map, and what it reads is fresh whoever writes. Each term gets a new client for its
// writes, which the next term's gateway blocklists.
#pragma once

#include <mutex>

#include "storage/arbiter.h"
#include "storage/rbd/connection.h"

namespace farblk::rbd {

// Making and destroying it may block.
class ImageAccess final : public Arbiter {
 public:
  explicit ImageAccess(Address address);
  virtual ~ImageAccess() = default;

  // These do not block, and are for any thread. A connection's last reference is ours.
  const Address& address() const { return address_; }
  const std::string& disk_id() const { return disk_id_; }
  std::uint64_t size() const { return size_; }
  std::shared_ptr<Connection> reader() const;  // Null if the image has gone.
  std::shared_ptr<Connection> writer() const;  // Null outside a term.
  void note_answer(bool was_write, int error);
  bool is_full() const { return is_full_; }

  void follow_image();  // Notices a resize, or that it has gone. Any helper thread.
  static void check_writable(const Connection& connection, const Address& address);

  Standing look() override;
  bool begin_term(std::uint64_t version) override;
  void fence_others() override;
  bool beat() override;
  bool save(const StateRecord& record) override;
  void end_term() override;
  std::uint64_t completions() const override { return completions_; }

 private:
  std::string action(std::string_view verb) const;
  std::string record_object() const;
  void replace(std::shared_ptr<Connection>& place, std::shared_ptr<Connection> successor);
  void close_unused();
  void refuse_foreign_owner(const std::string& known_owners);
  void prolong_blocklisting(const std::string& owner);
  bool write_in_term(const Values& values);

  const Address address_;
  std::string disk_id_, image_id_;
  std::atomic<std::uint64_t> size_ = 0, completions_ = 0;
  std::atomic<bool> is_full_ = false;

  mutable std::mutex mutex_;  // Never held across a call to Ceph.
  std::shared_ptr<Connection> reader_, writer_;
  std::vector<std::shared_ptr<Connection>> replaced_;  // Until their requests have ended.

  std::mutex following_;
  std::shared_ptr<Client> client_;  // The reader's. Null after it was shut out.
  std::optional<std::uint64_t> header_version_;

  std::shared_ptr<Connection> term_;
  std::string former_owner_;  // Of the lock, when the term began.
  std::uint64_t version_ = 0, beats_ = 0;
  Helpers errands_{1};
};

}  // namespace farblk::rbd
