#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

struct nl_msg;
struct nl_sock;

namespace farblk::nbd {

// One command to the kernel's NBD driver. The numbers are those of <linux/nbd-netlink.h>.
class DriverCommand {
 public:
  // Throws if there is no such driver.
  explicit DriverCommand(int command);

  void put_index(std::uint32_t index);
  void put(int attribute, std::uint64_t value);
  void put(int attribute, const std::string& text);
  void put_socket(int socket);

  int run();  // Returns 0 or an errno value.
  std::optional<std::uint32_t> answered_index() const { return answered_index_; }

 private:
  std::unique_ptr<nl_sock, void (*)(nl_sock*)> socket_;
  std::unique_ptr<nl_msg, void (*)(nl_msg*)> message_;
  std::optional<std::uint32_t> answered_index_;
};

}  // namespace farblk::nbd
