#include "storage/rbd/connection.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <mutex>

#include "core/log.h"
#include "core/process/locations.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk::rbd {
namespace {

// The operator's configuration may change these.
Values default_settings() {
  return {{"client_mount_timeout", "5"},
          {"err_to_stderr", "false"},  // It would write past our log, and may block.
          {"rbd_io_scheduler", "none"}};
}

// What the promises rest on. Without a cache, an answered write is durable and no read is stale.
Values fixed_settings() {
  return {{"rbd_cache", "false"},
          {"rbd_persistent_cache_mode", "disabled"},
          {"rbd_non_blocking_aio", "true"},
          {"rbd_blocklist_on_break_lock", "true"},
          {"rbd_blocklist_expire_seconds", "0"},  // With any other, librbd 16 cannot break a lock.
          {"rados_osd_op_timeout", "0"}};         // A write that has timed out can still land.
}

// A helper thread may be inside Ceph's libraries for as long as the cluster does not answer. Their
// static objects must not be destroyed beneath it, so this runs first and ends the process.
void exit_before_ceph(int status, void* /*unused*/) {
  log::drain();
  (void)std::fflush(nullptr);
  _exit(status);
}

// It is never unloaded.
Entry& load_module(const std::string& action) {
  const std::string path = folder_of(read_link("/proc/self/exe")) + "/../lib/farblk/ceph.so";
  void* module = dlopen(path.c_str(), RTLD_NOW);
  void* entry = module != nullptr ? dlsym(module, kEntryName) : nullptr;
  if (entry != nullptr) {
    [[maybe_unused]] static const int once = on_exit(exit_before_ceph, nullptr);
    return *reinterpret_cast<Entry*>(entry);
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
  throw Error(ENOPKG, action, fmt::format("the module for Ceph is missing ({})", dlerror()),
              "install farblk-ceph in the version of farblkd, or build with librbd-dev");
}

struct SharedClient {
  static SharedClient& of(Address address) {
    static std::mutex all_mutex;
    static auto* const all =
        new std::map<std::string, SharedClient>;  // Helpers may outlast main().
    address.snapshot.clear();
    const std::lock_guard lock(all_mutex);
    return (*all)[address.to_string()];
  }

  std::mutex mutex;
  std::weak_ptr<Client> client;
};

std::shared_ptr<Client> connect_for_reading(const Address& address, const std::string& action) {
  SharedClient& shared = SharedClient::of(address);
  std::unique_lock lock(shared.mutex);
  if (auto client = shared.client.lock()) return client;
  lock.unlock();  // Or each would wait its turn for a cluster that does not answer.
  const auto fresh = connect(address, action);
  lock.lock();
  const auto quicker = shared.client.lock();
  if (!quicker) shared.client = fresh;
  lock.unlock();
  return quicker ? quicker : fresh;
}

void check_settings(const Values& in_force, const std::string& action) {
  for (const auto& [name, wanted] : fixed_settings()) {
    const auto found = in_force.find(name);
    if (found == in_force.end() || found->second == wanted) continue;
    throw Error(EINVAL, action,
                fmt::format("its pool or the image sets {} to {}, and farblk needs {}", name,
                            printable(found->second), wanted),
                "remove that with 'rbd config image remove' or 'rbd config pool remove'");
  }
}

}  // namespace

std::shared_ptr<Client> connect(const Address& address, const std::string& action) {
  const std::string user = address.user.empty() ? "admin" : address.user;
  Entry& new_client = load_module(action);
  // Ceph's library would wait for ever on a named pipe.
  const char* from_environment = secure_getenv("CEPH_CONF");
  const std::string conf =
      address.conf.empty() && from_environment != nullptr ? from_environment : address.conf;
  std::shared_ptr<Client> client;
  try {
    if (access(conf.c_str(), R_OK) == 0) check_readable(conf);
    client.reset(new_client(user.c_str()));
    client->configure(default_settings(), address.conf, fixed_settings());
  } catch (const std::system_error& error) {
    throw Error(error.code().value(), action,
                "cannot read Ceph's configuration: " + error.code().message(),
                "name the file with ?conf=FILE or CEPH_CONF");
  }
  try {
    client->connect();
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    if (code == ETIMEDOUT) {
      throw Error(code, action, "the cluster's monitors do not answer",
                  "check mon_host, the network and 'ceph status'");
    }
    throw Error(code, action,
                fmt::format("the cluster does not let client.{} in: {}", printable(user),
                            error.code().message()),
                "check ?user=NAME and its keyring");
  }
  try {
    client->enter_pool(address.pool, address.name_space);
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    throw Error(code, action, code == ENOENT ? "there is no such pool" : "",
                "see 'ceph osd pool ls'");
  }
  return client;
}

std::string nonce_of(std::string_view address) {
  const std::string_view tail = address.substr(address.rfind('/') + 1);
  return std::string(tail.substr(0, tail.find(']')));
}

void Connection::drop_shared_client(const Address& address) {
  SharedClient& shared = SharedClient::of(address);
  const std::lock_guard lock(shared.mutex);
  shared.client.reset();
}

Connection::Connection(const Address& address, bool writable) : is_writable(writable) {
  const std::string action = "cannot open " + printable(address.to_string());
  client = writable ? connect(address, action) : connect_for_reading(address, action);
  try {
    image = client->open(address.image, address.snapshot, writable);
  } catch (const std::system_error& error) {
    const int code = error.code().value();
    if (code == ESHUTDOWN && !writable) drop_shared_client(address);
    if (code == ENOENT) {
      throw Error(code, action,
                  address.snapshot.empty() ? "there is no such image"
                                           : "there is no such image or snapshot",
                  "'rbd ls -l' shows them, and 'farblk export add --size' makes one");
    }
    const bool is_forbidden = code == EPERM || code == EACCES;
    throw Error(
        code, action, {},
        is_forbidden ? "give the user mon and osd 'profile rbd' with 'ceph auth caps'" : "");
  }
  calling_ceph(action, [&] {
    facts = image->facts();
    check_settings(image->settings(), action);
    disk_id = fmt::format("rbd:{}:{}:{}", client->cluster_id(), client->pool_id(), facts.id);
    if (!address.snapshot.empty())
      disk_id += fmt::format("@{}", image->snapshot_id(address.snapshot));
  });
}

bool Connection::has_lock() const {
  const auto locker = client->locker_of(header_object());
  return locker && nonce_of(locker->address) == nonce_of(client->address());
}

}  // namespace farblk::rbd
