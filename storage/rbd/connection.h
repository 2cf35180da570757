// An RBD image as one Ceph client has it open.
#pragma once

#include <atomic>
#include <system_error>

#include "farblk/error.h"
#include "storage/rbd/address.h"
#include "storage/rbd/library.h"

namespace farblk::rbd {

// Runs calls to the library, and turns what they throw into an Error.
template <class Calls>
auto calling_ceph(std::string_view action, const Calls& calls) {
  try {
    return calls();
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    const bool is_full = code == ENOSPC || code == EDQUOT;
    throw Error(code, action, is_full ? "its pool or cluster is full" : "", "see 'ceph status'");
  }
}

// Ceph spells a client's address in several ways, but each ends with the same random number.
std::string nonce_of(std::string_view address);

// A new client, in the address's pool. Throws an Error that begins with `action`.
std::shared_ptr<Client> connect(const Address& address, const std::string& action);

// Making and destroying it may block.
struct Connection {
  // Throws if the image is out of reach, or set up so that it is not safe to serve. A writable one
  // has a client of its own. The others share one for each image and its snapshots, since a client
  // takes some 16 threads.
  Connection(const Address& address, bool writable);
  // After the cluster has shut their client out, the next of those gets a new one.
  static void drop_shared_client(const Address& address);

  std::string header_object() const { return "rbd_header." + facts.id; }
  bool has_lock() const;  // It asks the cluster.

  const bool is_writable;
  std::shared_ptr<Client> client;
  std::unique_ptr<Image> image;
  Image::Facts facts;
  std::string disk_id;
  std::optional<std::uint64_t> header_version;  // From before the image was opened, if known.
  std::atomic<bool> is_shut_out = false;        // It was blocklisted, or has lost the lock.
};

}  // namespace farblk::rbd
