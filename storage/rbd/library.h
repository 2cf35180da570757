// What farblk needs of Ceph's libraries. They are large, so all calls to them are in a module that
// is loaded on demand. The two sides share nothing but this header.
//
// Every call may block and throws std::system_error, unless it says otherwise.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <ctime>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace farblk::rbd {

using Values = std::map<std::string, std::string>;

struct Range {
  std::uint64_t offset = 0, length = 0;
};

struct Transfer {
  enum class Kind : std::uint8_t { read, write, discard, zero, zero_in_full };

  Kind kind{};
  Range range;
  std::vector<iovec> data;
  // On any thread. `result` is a negative errno value; or else, for a read, the bytes that it got.
  void (*ended)(Transfer&, std::int64_t result) = nullptr;
};

// Who has the lock of an object. Here and elsewhere, an address has the form HOST:PORT/NONCE.
struct Locker {
  std::string client, cookie, address;
};

struct PoolSpace {
  std::uint64_t stored = 0, available = 0;
  std::uint64_t quota = 0;  // 0 for none.
};

class Image {
 public:
  struct Facts {
    std::string id;
    std::uint64_t size = 0, object_size = 0, stripe_unit = 0;
    std::int64_t data_pool = 0;
    bool has_lock = false, has_journal = false, has_fast_diff = false, has_parent = false;
    bool has_custom_striping = false;
    bool knows_its_holes = false;  // So that used_ranges() is quick and right.
  };

  struct Snapshot {
    std::uint64_t id = 0;
    timespec taken_at{};
    std::string name;
  };

  virtual ~Image() = default;

  virtual Facts facts() = 0;
  virtual std::uint64_t size() = 0;  // With the lock, it tells of a shrink before any data goes.
  virtual Values settings() = 0;     // Those in force, which a pool or an image can override.
  virtual void submit(Transfer& transfer) noexcept = 0;  // It does not block.
  virtual std::string read(std::uint64_t offset, std::size_t length) = 0;
  virtual std::vector<Range> used_ranges(Range within) = 0;  // Not those of a parent.

  // For a snapshot: what was written, zeroed or discarded since an earlier one.
  virtual std::vector<Range> changed_ranges(const std::string& since, Range within) = 0;
  virtual bool has_clones() = 0;
  virtual std::vector<std::string> watchers() = 0;
  virtual void take_lock() = 0;  // Nobody gets it for the asking from then on.
  virtual void release_lock() = 0;

  virtual void grow(std::uint64_t size) = 0;
  virtual std::vector<Snapshot> snapshots() = 0;
  virtual void create_snapshot(const std::string& name) = 0;
  virtual std::uint64_t snapshot_id(const std::string& name) = 0;
  virtual void remove_snapshot(std::uint64_t id) = 0;
  virtual void roll_back(const std::string& snapshot) = 0;
};

// One client of a cluster, which is what a blocklist shuts out. It must outlive its images.
class Client {
 public:
  virtual ~Client() = default;

  // In this order. An empty `file` stands for Ceph's usual places, CEPH_CONF first.
  virtual void configure(const Values& defaults, const std::string& file, const Values& fixed) = 0;
  virtual void connect() = 0;
  virtual void enter_pool(const std::string& pool, const std::string& name_space) = 0;

  virtual std::string cluster_id() = 0;
  virtual std::int64_t pool_id() = 0;
  virtual std::string address() = 0;
  virtual bool has_pool(std::int64_t id) = 0;                        // As far as it has heard.
  virtual std::optional<PoolSpace> space_of(std::int64_t pool) = 0;  // Empty without a manager.

  virtual std::map<std::string, std::time_t> blocklist() = 0;  // Addresses, and when each expires.
  virtual void add_to_blocklist(const std::string& address, std::uint32_t seconds) = 0;
  virtual void remove_from_blocklist(const std::string& address) = 0;
  // Afterwards, no client that the cluster has blocklisted by now can overtake a request of ours.
  virtual void catch_up() = 0;
  virtual std::unique_ptr<Image> open(const std::string& name, const std::string& snapshot,
                                      bool writable) = 0;

  virtual void create_image(const std::string& name, std::uint64_t size) = 0;
  // The snapshot need not be protected, and can be deleted while the clone exists.
  struct Parent {
    std::string pool, name_space, image, snapshot;
  };
  virtual void clone_image(const Parent& parent, const std::string& name) = 0;
  virtual void remove_image(const std::string& name) = 0;
  virtual void remove_object(const std::string& object) = 0;  // If it exists.

  virtual std::optional<Locker> locker_of(const std::string& object) = 0;  // Of RBD's lock.
  virtual void break_lock(const std::string& object,
                          const Locker& locker) = 0;  // It fences nobody.
  // It changes with each change of the object or of its lock. Empty if that is missing.
  virtual std::optional<std::uint64_t> version_of(const std::string& object) = 0;
  virtual Values read_values(const std::string& object) = 0;  // None if it is missing.
  // In one step, and only if `key` still has the value `expected`. Returns whether it had. It
  // works in a full pool too.
  virtual bool write_values(const std::string& object, const std::string& key,
                            const std::string& expected, const Values& values) = 0;
};

// The module's one symbol. Its number goes up with any change to this header.
inline constexpr const char* kEntryName = "farblk_new_ceph_client_4";
using Entry = Client*(const char* user);

}  // namespace farblk::rbd
