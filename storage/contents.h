// What the bytes of a disk tell about how it is meant to be used.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace farblk {

// Gives the bytes at a multiple of 4 KiB, or fewer.
using Peek = std::function<std::string(std::uint64_t offset, std::size_t length)>;

// A file that is not a disk itself, but has one inside.
struct Container {
  std::string_view name;
  std::string_view unpack;  // The command that makes it raw, if that is not qemu-img.
};
std::optional<Container> find_container(const Peek& peek, std::uint64_t size);

// The sector size that its partition table was written for, or 0. A GPT tells. For an MBR it is a
// guess, by where the first partition has its data.
std::uint32_t sectors_of_gpt(const Peek& peek);
std::uint32_t sectors_of_mbr(const Peek& peek);

}  // namespace farblk
