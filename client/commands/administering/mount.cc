// farblk mount: the attribute tree as files. Every operation is a request on the control socket.
#define FUSE_USE_VERSION 31
#include <fuse.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "client/commands/programs.h"
#include "core/log.h"
#include "core/process/locations.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

struct MountedTree {
  const Programs& programs;
  std::mutex mutex;
  // For each open file, what was read at the last offset 0, so that a value cannot change between
  // two reads of it. Owned here, because FUSE does not release what is open at the unmount.
  std::map<std::uint64_t, std::string> snapshots;
  std::uint64_t files_opened = 0;
};

MountedTree& mounted_tree() { return *static_cast<MountedTree*>(fuse_get_context()->private_data); }

const Programs& mounted_programs() { return mounted_tree().programs; }

// A caller sees only an errno value, so the sentence goes to the log.
template <class Work>
int as_fuse_result(Work work, LogLevel level = LogLevel::debug) {
  try {
    return work();
  } catch (const Error& error) {
    log::at(level, "{}", error.what());
    return error.code() > 0 && error.code() < 512 ? -error.code() : -EIO;
  } catch (const std::exception& error) {
    log::error("{}", error.what());
    return -EIO;
  }
}

tree::Kind kind_at(std::string_view path) {
  // The mount point must stay usable while the program restarts.
  if (path == "/") return tree::Kind::directory;
  return mounted_programs().read(path, 0).front().entries.front().kind;
}

int fuse_attributes(const char* path, struct stat* status, fuse_file_info*) {
  return as_fuse_result([&] {
    const tree::Kind kind = kind_at(path);
    *status = {};
    status->st_mode = kind == tree::Kind::directory ? S_IFDIR | 0755
                      : kind == tree::Kind::value   ? S_IFREG | 0444
                                                    : S_IFREG | 0644;
    status->st_nlink = 1;
    status->st_size = kind == tree::Kind::directory ? 0 : 4096;  // As in sysfs.
    status->st_uid = geteuid();
    status->st_gid = getegid();
    status->st_atime = status->st_mtime = status->st_ctime = time(nullptr);
    return 0;
  });
}

int fuse_list(const char* path, void* listing, fuse_fill_dir_t add, off_t, fuse_file_info*,
              fuse_readdir_flags) {
  return as_fuse_result([&] {
    std::set<std::string> names{".", ".."};
    for (const auto& [socket, entries] : mounted_programs().read(path, 1)) {
      for (std::size_t i = 1; i < entries.size(); ++i) names.insert(file_name_of(entries[i].path));
    }
    for (const std::string& name : names) add(listing, name.c_str(), nullptr, 0, {});
    return 0;
  });
}

int fuse_open_file(const char* path, fuse_file_info* file) {
  return as_fuse_result([&] {
    if ((file->flags & O_ACCMODE) != O_RDONLY && kind_at(path) == tree::Kind::value) return -EACCES;
    const std::lock_guard lock(mounted_tree().mutex);
    file->fh = ++mounted_tree().files_opened;
    return 0;
  });
}

int fuse_release_file(const char*, fuse_file_info* file) {
  const std::lock_guard lock(mounted_tree().mutex);
  mounted_tree().snapshots.erase(file->fh);
  return 0;
}

int fuse_read_file(const char* path, char* buffer, std::size_t size, off_t offset,
                   fuse_file_info* file) {
  return as_fuse_result([&] {
    const std::string fresh =
        offset == 0 ? mounted_programs().read_one(path, 0).entries.front().text + "\n" : "";
    const std::lock_guard lock(mounted_tree().mutex);
    std::string& text = mounted_tree().snapshots[file->fh];
    if (offset == 0) text = fresh;
    return static_cast<int>(text.copy(buffer, size, std::min<std::size_t>(offset, text.size())));
  });
}

// As in sysfs, each write is one whole value.
int fuse_write_file(const char* path, const char* text, std::size_t size, off_t, fuse_file_info*) {
  const auto work = [&] {
    write_attribute(mounted_programs().read_one(path, 0).socket, path, {text, size});
    return static_cast<int>(size);
  };
  return as_fuse_result(work, LogLevel::warning);
}

fuse_operations tree_operations() {
  fuse_operations operations{};
  operations.init = [](fuse_conn_info*, fuse_config* config) {
    config->entry_timeout = config->attr_timeout = config->negative_timeout = 0;
    config->direct_io = 1;
    return fuse_get_context()->private_data;
  };
  operations.getattr = fuse_attributes;
  operations.readdir = fuse_list;
  operations.open = fuse_open_file;
  operations.release = fuse_release_file;
  operations.read = fuse_read_file;
  operations.write = fuse_write_file;
  operations.truncate = [](const char*, off_t, fuse_file_info*) { return 0; };
  operations.create = [](const char*, mode_t, fuse_file_info*) { return -EACCES; };
  return operations;
}

}  // namespace

int run_mount(Invocation& call) {
  Programs programs(call.options());
  const std::string folder = call.parse(1, 1)[0];
  const std::string action = "cannot mount the tree on " + printable(folder);
  struct stat status{};
  errno = 0;
  if (stat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) {
    if (errno == ENOTCONN) {
      throw Error(ENOTCONN, action, "a dead mount is in the way",
                  "remove it with 'fusermount3 -u'");
    }
    throw Error(ENOTDIR, action, "it is not a directory", "create it first");
  }
  programs.read("", 0);

  const fuse_operations operations = tree_operations();
  MountedTree served{programs};
  fuse_args arguments{};
  fuse_opt_add_arg(&arguments, "farblk");
  fuse_opt_add_arg(&arguments, "-ofsname=farblk,subtype=farblk");
  const std::unique_ptr<fuse, decltype(&fuse_destroy)> filesystem(
      fuse_new(&arguments, &operations, sizeof operations, &served), fuse_destroy);
  fuse_opt_free_args(&arguments);
  if (!filesystem || fuse_mount(filesystem.get(), folder.c_str()) != 0) {
    throw Error(EIO, action, "FUSE refused", "install fuse3, and check that you may use /dev/fuse");
  }
  const std::unique_ptr<fuse, decltype(&fuse_unmount)> mounted(filesystem.get(), fuse_unmount);
  fuse_set_signal_handlers(fuse_get_session(filesystem.get()));
  print(folder + "\n");
  // With threads, because a write such as map_device takes its time.
  const int result = fuse_loop_mt(filesystem.get(), 0);
  fuse_remove_signal_handlers(fuse_get_session(filesystem.get()));
  if (result < 0) throw Error(-result, "the mounted tree failed");
  return 0;
}

}  // namespace farblk::cli
