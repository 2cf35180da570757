// /dev/nbdN, through the netlink interface of the kernel's driver.
//
// The driver stops a device's queue while it changes it, and waits for the requests in it. So the
// calls marked "waits for I/O" must never run on the thread that serves the device.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "block/disk.h"
#include "core/fd.h"

namespace farblk::nbd {

// A name for a device: copying or destroying it changes nothing. All failures throw.
class Device {
 public:
  struct Settings {
    std::string backend;  // Marks the device as ours, for find().
    Geometry geometry;
    std::chrono::seconds patience{};  // How long its I/O waits while no process serves it.
  };
  struct Attached;

  explicit Device(unsigned index) : index_(index) {}
  bool operator==(const Device&) const = default;

  // Throws with the fix if the driver or the privilege is missing.
  static void check_support();
  static std::optional<Device> parse(std::string_view path);
  // The device that an earlier process left configured.
  static std::optional<Device> find(const std::string& backend);
  // Configures `wanted`, or any free device.
  static Attached connect(std::optional<Device> wanted, const Settings& settings);

  // Gives a configured device a new socket, and returns the end to serve. It waits a while for the
  // driver to notice that the old one is dead.
  Fd reconnect(const Settings& settings) const;
  // Sets the size, and how soon requests are resent after a restart. Waits for I/O.
  void adjust(const Settings& settings) const;
  // Fails what the device still has. Waits for I/O, unless its socket is closed.
  void disconnect() const;
  // Disconnects it if nobody has it open, be it a process or the kernel. Otherwise, or in doubt,
  // returns who is using it. Takes a few seconds at most.
  std::string disconnect_if_unused(const Settings& settings) const;
  // Has the kernel read the partition table, unless it has since the device was connected. Waits
  // for I/O, for no longer than `patience` if that is given.
  void read_partitions(std::optional<std::chrono::seconds> patience) const;

  std::string name() const { return "nbd" + std::to_string(index_); }
  std::string path() const { return "/dev/" + name(); }

 private:
  void check_is_ours(const Settings& settings, const std::string& action) const;
  int set_client_flags(const Settings& settings, std::uint64_t flags) const;
  std::string attribute(const std::string& relative_path) const;

  unsigned index_;
};

struct Device::Attached {
  Device device;
  Fd socket;
};

}  // namespace farblk::nbd
