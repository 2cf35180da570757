// The real programs, driven by independent NBD clients over whichever link the environment names:
//
//   FARBLK_TEST_LISTEN   the daemon's listener (tcp://127.0.0.1:0)
//   FARBLK_TEST_SMALL    if set, less data is moved: for an emulated CPU
//   FARBLK_BIN           the programs (../bin from this one)
#pragma once

#include <gtest/gtest.h>
#include <libnbd.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <string>

#include "tests/e2e/process.h"

namespace farblk::e2e {

inline constexpr std::uint64_t kKibibyte = 1024, kMebibyte = 1024 * kKibibyte;

using NbdHandle = std::unique_ptr<nbd_handle, decltype(&nbd_close)>;

NbdHandle connect_to(const std::string& uri);
std::string pattern(std::size_t length, std::uint64_t seed);
std::string read_range(const std::string& path, std::uint64_t offset, std::size_t length);
// `full` on the host, a quarter of it in the guest.
std::uint64_t scaled(std::uint64_t full);

class EndToEnd : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;  // Each server must exit 0 on SIGTERM.

  std::string path(const std::string& name) const { return folder_ + "/" + name; }
  std::string make_image(const std::string& name, std::uint64_t size) const;
  static std::string program(const std::string& name);

  void start_daemon(const Words& arguments);
  const std::string& daemon_uri() const { return daemon_uri_; }
  // Returns the mapping's NBD URI.
  std::string map(const std::string& name, const Words& arguments = {});
  // An image called "disk" of this size, exported and mapped.
  std::string map_new_disk(std::uint64_t size, const std::string& export_options = "");

  Process& start(const Words& argv);
  Process& start_fio(const std::string& job, const std::string& uri, std::uint64_t size);
  static testing::AssertionResult succeeds(Process& process);
  testing::AssertionResult succeeds(const Words& argv) { return succeeds(start(argv)); }

 private:
  std::string serve(Words argv, const Words& arguments);

  std::string folder_, daemon_uri_;
  std::deque<Process> processes_;
  std::deque<Process*> servers_;  // Newest first, which is the order to stop them in.
};

}  // namespace farblk::e2e
