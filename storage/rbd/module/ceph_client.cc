#include <array>
#include <cstdlib>

#include "storage/rbd/module/ceph_image.h"
#include "storage/rbd/module/monitors.h"

namespace farblk::rbd {
namespace {

using Handle = std::unique_ptr<void, void (*)(void*)>;

constexpr const char* kLockName = "rbd_lock";

Handle new_image_options() {
  rbd_image_options_t options = nullptr;
  rbd_image_options_create(&options);
  return {options, rbd_image_options_destroy};
}

class CephClient final : public Client {
 public:
  explicit CephClient(const char* user) {
    rados_t cluster = nullptr;
    checked(rados_create(&cluster, user));
    cluster_.reset(cluster);
  }

  void configure(const Values& defaults, const std::string& file, const Values& fixed) override {
    // A value that is set directly would outrank the file.
    for (const auto& [name, value] : defaults) {
      const std::string option = std::string("--default-").append(name).append("=").append(value);
      std::array<const char*, 2> words{"farblkd", option.c_str()};
      checked(rados_conf_parse_argv(cluster_.get(), words.size(), words.data()));
    }
    checked(rados_conf_read_file(cluster_.get(), file.empty() ? nullptr : file.c_str()));
    for (const auto& [name, value] : fixed)
      checked(rados_conf_set(cluster_.get(), name.c_str(), value.c_str()));
  }
  void connect() override { checked(rados_connect(cluster_.get())); }

  void enter_pool(const std::string& pool, const std::string& name_space) override {
    rados_ioctx_t entered = nullptr;
    checked(rados_ioctx_create(cluster_.get(), pool.c_str(), &entered));
    pool_.reset(entered);
    rados_ioctx_set_namespace(entered, name_space.c_str());
    rados_set_pool_full_try(entered);  // Otherwise a write to a full pool waits without a word.
  }

  std::string cluster_id() override {
    std::array<char, 64> text{};
    checked(rados_cluster_fsid(cluster_.get(), text.data(), text.size()));
    return text.data();
  }
  std::int64_t pool_id() override { return rados_ioctx_get_id(pool_.get()); }
  std::string address() override {
    char* text = nullptr;
    checked(rados_getaddrs(cluster_.get(), &text));
    const Handle owned(text, std::free);
    return plain_address(text);
  }
  bool has_pool(std::int64_t id) override {
    char nothing = 0;
    return rados_pool_reverse_lookup(cluster_.get(), id, &nothing, 0) != -ENOENT;
  }
  std::optional<PoolSpace> space_of(std::int64_t pool) override {
    return ask_for_space(cluster_.get(), pool);
  }

  std::map<std::string, std::time_t> blocklist() override {
    return ask_for_blocklist(cluster_.get());
  }
  void add_to_blocklist(const std::string& address, std::uint32_t seconds) override {
    checked(rados_blocklist_add(cluster_.get(), std::string(address).data(), seconds));
  }
  void remove_from_blocklist(const std::string& address) override {
    ask_to_unblock(cluster_.get(), address);
  }
  void catch_up() override { checked(rados_wait_for_latest_osdmap(cluster_.get())); }

  std::unique_ptr<Image> open(const std::string& name, const std::string& snapshot,
                              bool writable) override {
    return open_image(pool_.get(), name, snapshot, writable);
  }

  void create_image(const std::string& name, std::uint64_t size) override {
    checked(rbd_create4(pool_.get(), name.c_str(), size, new_image_options().get()));
  }

  void clone_image(const Parent& parent, const std::string& name) override {
    rados_ioctx_t entered = nullptr;
    checked(rados_ioctx_create(cluster_.get(), parent.pool.c_str(), &entered));
    const Handle parent_pool(entered, rados_ioctx_destroy);
    rados_ioctx_set_namespace(entered, parent.name_space.c_str());
    const Handle options = new_image_options();
    checked(rbd_image_options_set_uint64(options.get(), RBD_IMAGE_OPTION_CLONE_FORMAT, 2));
    checked(rbd_clone3(entered, parent.image.c_str(), parent.snapshot.c_str(), pool_.get(),
                       name.c_str(), options.get()));
  }

  void remove_image(const std::string& name) override {
    checked(rbd_remove(pool_.get(), name.c_str()));
  }

  void remove_object(const std::string& object) override {
    if (const int result = rados_remove(pool_.get(), object.c_str()); result != -ENOENT)
      checked(result);
  }

  std::optional<Locker> locker_of(const std::string& object) override {
    constexpr std::size_t kRoom = 4096;
    std::array<std::array<char, kRoom>, 4> texts{};
    std::array<std::size_t, 4> sizes{kRoom, kRoom, kRoom, kRoom};
    auto& [tag, clients, cookies, addresses] = texts;
    int is_exclusive = 0;
    const auto count = static_cast<int>(rados_list_lockers(
        pool_.get(), object.c_str(), kLockName, &is_exclusive, tag.data(), sizes.data(),
        clients.data(), &sizes[1], cookies.data(), &sizes[2], addresses.data(), &sizes[3]));
    if (count == -ENOENT || checked(count) == 0) return std::nullopt;
    return Locker{clients.data(), cookies.data(), plain_address(addresses.data())};
  }
  void break_lock(const std::string& object, const Locker& locker) override {
    const int result = rados_break_lock(pool_.get(), object.c_str(), kLockName,
                                        locker.client.c_str(), locker.cookie.c_str());
    if (result != -ENOENT) checked(result);
  }

  // The version that the plain call leaves behind is shared by all threads.
  std::optional<std::uint64_t> version_of(const std::string& object) override {
    rados_completion_t completion = nullptr;
    checked(rados_aio_create_completion2(nullptr, nullptr, &completion));
    const Handle owned(completion, rados_aio_release);
    checked(rados_aio_stat(pool_.get(), object.c_str(), completion, nullptr, nullptr));
    rados_aio_wait_for_complete(completion);
    const int result = rados_aio_get_return_value(completion);
    if (result == -ENOENT) return std::nullopt;
    checked(result);
    return rados_aio_get_version(completion);
  }

  Values read_values(const std::string& object) override {
    constexpr std::uint64_t kMostValues = 64;
    const Handle operation(rados_create_read_op(), rados_release_read_op);
    rados_omap_iter_t found = nullptr;
    rados_read_op_omap_get_vals2(operation.get(), "", "", kMostValues, &found, nullptr, nullptr);
    const Handle owned(found, rados_omap_get_end);
    const int result = rados_read_op_operate(operation.get(), pool_.get(), object.c_str(), 0);
    if (result == -ENOENT) return {};
    checked(result);
    Values values;
    while (true) {
      char* key = nullptr;
      char* value = nullptr;
      std::size_t size = 0;
      checked(rados_omap_get_next(found, &key, &value, &size));
      if (key == nullptr) return values;
      values[key] = size == 0 ? "" : std::string(value, size);
    }
  }

  bool write_values(const std::string& object, const std::string& key, const std::string& expected,
                    const Values& values) override {
    std::vector<const char*> keys;
    std::vector<const char*> texts;
    std::vector<std::size_t> sizes;
    for (const auto& [name, text] : values) {
      keys.push_back(name.c_str());
      texts.push_back(text.data());
      sizes.push_back(text.size());
    }
    const Handle operation(rados_create_write_op(), rados_release_write_op);
    rados_write_op_create(operation.get(), LIBRADOS_CREATE_IDEMPOTENT, nullptr);
    rados_write_op_omap_cmp(operation.get(), key.c_str(), LIBRADOS_CMPXATTR_OP_EQ, expected.data(),
                            expected.size(), nullptr);
    rados_write_op_omap_set(operation.get(), keys.data(), texts.data(), sizes.data(), keys.size());
    const int result = rados_write_op_operate(operation.get(), pool_.get(), object.c_str(), nullptr,
                                              LIBRADOS_OPERATION_FULL_FORCE);
    return result != -ECANCELED && checked(result) >= 0;
  }

 private:
  Handle cluster_{nullptr, rados_shutdown};
  Handle pool_{nullptr, rados_ioctx_destroy};
};

}  // namespace
}  // namespace farblk::rbd

extern "C" [[gnu::visibility("default")]] farblk::rbd::Client* farblk_new_ceph_client_4(
    const char* user) {
  return new farblk::rbd::CephClient(user);
}
