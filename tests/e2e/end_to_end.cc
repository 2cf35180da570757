#include "tests/e2e/end_to_end.h"

#include <fcntl.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>

#include "core/fd.h"
#include "farblk/error.h"

namespace farblk::e2e {
namespace {

std::string setting(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

}  // namespace

NbdHandle connect_to(const std::string& uri) {
  NbdHandle handle(nbd_create(), nbd_close);
  if (nbd_connect_uri(handle.get(), uri.c_str()) != 0) throw std::runtime_error(nbd_get_error());
  return handle;
}

std::string pattern(std::size_t length, std::uint64_t seed) {
  std::string bytes(length, '\0');
  std::uint64_t word = std::mt19937_64(seed)();
  for (std::size_t at = 0; at < length; at += sizeof word) {
    word = word * 6364136223846793005U + 1;  // Cheap, and no two words are alike.
    std::memcpy(&bytes[at], &word, std::min(sizeof word, length - at));
  }
  return bytes;
}

std::string read_range(const std::string& path, std::uint64_t offset, std::size_t length) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string bytes(length, '\0');
  const ssize_t count = pread(file.get(), bytes.data(), length, static_cast<off_t>(offset));
  if (count < 0) throw Error(errno, "cannot read " + path);
  bytes.resize(count);
  return bytes;
}

std::uint64_t scaled(std::uint64_t full) {
  return setting("FARBLK_TEST_SMALL", "").empty() ? full : full / 4;
}

void EndToEnd::SetUp() {
  folder_ = std::filesystem::temp_directory_path() / "farblk-e2e-XXXXXX";
  ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  // Debian leaves the filesystem tools off an ordinary user's PATH.
  setenv("PATH", (setting("PATH", "/usr/bin") + ":/usr/sbin").c_str(), 1);
}

void EndToEnd::TearDown() {
  for (Process* server : servers_) EXPECT_EQ(server->stop(), 0);
  if (HasFailure()) {
    for (const Process* server : servers_) std::cout << server->transcript();
  }
  processes_.clear();
  std::filesystem::remove_all(folder_);
}

std::string EndToEnd::make_image(const std::string& name, std::uint64_t size) const {
  std::ofstream(path(name)).flush();
  std::filesystem::resize_file(path(name), size);
  return path(name);
}

std::string EndToEnd::program(const std::string& name) {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  return setting("FARBLK_BIN", build / "bin") + "/" + name;
}

Process& EndToEnd::start(const Words& argv) {
  return processes_.emplace_back(argv, path("process" + std::to_string(processes_.size())));
}

std::string EndToEnd::serve(Words argv, const Words& arguments) {
  argv.insert(argv.end(), arguments.begin(), arguments.end());
  servers_.push_front(&start(argv));
  return servers_.front()->first_line();
}

void EndToEnd::start_daemon(const Words& arguments) {
  const std::string listen = setting("FARBLK_TEST_LISTEN", "tcp://127.0.0.1:0");
  Words with_rules = arguments;  // RDMA does not tell the daemon which user a client is.
  for (std::size_t i = 1; i < with_rules.size(); ++i) {
    if (with_rules[i - 1] == "--export") with_rules[i] += ",allow=local";
  }
  daemon_uri_ = serve({program("farblkd"), "--listen", listen, "--control", path("daemon.sock"),
                       "--state-dir", path("state")},
                      with_rules);
}

std::string EndToEnd::map(const std::string& name, const Words& arguments) {
  const std::string stem = path("map" + std::to_string(servers_.size()));
  std::filesystem::create_directory(stem);
  return serve({program("farblk"), "map", name, "--path", daemon_uri_, "--nbd",
                "nbd+unix:///?socket=" + stem + "/nbd", "--control", stem + "/control"},
               arguments);
}

std::string EndToEnd::map_new_disk(std::uint64_t size, const std::string& export_options) {
  start_daemon({"--export", "disk=" + make_image("disk", size) + export_options});
  return map("disk");
}

Process& EndToEnd::start_fio(const std::string& job, const std::string& uri, std::uint64_t size) {
  // The job files name no target, so that they serve for devices too.
  const std::string copy = path("job" + std::to_string(processes_.size()));
  std::ofstream(copy) << "[global]\nioengine=nbd\nuri=" << uri << "\n"
                      << std::ifstream(FARBLK_FIO_JOBS "/" + job + ".fio").rdbuf();
  return start({"env", "SIZE=" + std::to_string(size), "fio", copy});
}

testing::AssertionResult EndToEnd::succeeds(Process& process) {
  const int status = process.wait();
  if (status == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "exit status " << status << ": " << process.transcript();
}

}  // namespace farblk::e2e
