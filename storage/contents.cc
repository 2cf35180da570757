#include "storage/contents.h"

#include <endian.h>

#include <array>
#include <cstring>

namespace farblk {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kSmallSector = 512, kLargeSector = 4096;

struct Signature {
  std::size_t offset;
  std::string_view bytes;
  Container container;
};

constexpr std::array kInFirstSector{
    Signature{0, "QFI\xfb\0\0\0\1"sv, {"qcow"}},
    Signature{0, "QFI\xfb", {"qcow2"}},
    Signature{0, "QED\0"sv, {"qed"}},
    Signature{0, "KDMV", {"vmdk"}},
    Signature{0, "COWD", {"vmdk"}},
    Signature{0, "# Disk DescriptorFile", {"vmdk"}},
    Signature{0, "vhdxfile", {"vhdx"}},
    Signature{0, "conectix", {"vpc"}},
    Signature{64, "\x7f\x10\xda\xbe", {"vdi"}},
    Signature{0, "WithoutFreeSpace", {"parallels"}},
    Signature{0, "WithouFreSpacExt", {"parallels"}},
    Signature{0, "Bochs Virtual HD Image", {"bochs"}},
    Signature{0, "#!/bin/sh\n#V2.0 Format", {"cloop"}},
    Signature{0, "\x1f\x8b\x08", {"gzip", "gunzip"}},
    Signature{0, "\xfd\x37zXZ\0"sv, {"xz", "unxz"}},
    Signature{0, "\x28\xb5\x2f\xfd", {"zstd", "unzstd"}},
    Signature{4, "1AY&SY", {"bzip2", "bunzip2"}},
    Signature{0, "PK\3\4", {"zip", "unzip"}},
    Signature{257, "ustar", {"tar", "tar -xf"}},
};
constexpr std::array kInLastSector{
    Signature{0, "conectix", {"vpc"}},
    Signature{0, "koly\0\0\0\4"sv, {"dmg"}},
};

bool has_at(std::string_view data, std::size_t offset, std::string_view bytes) {
  return offset < data.size() && data.substr(offset).starts_with(bytes);
}

std::string sector_at(const Peek& peek, std::uint64_t offset) {
  const std::size_t lead = offset % kLargeSector;
  const std::string data = peek(offset - lead, lead + kSmallSector);
  return lead < data.size() ? data.substr(lead) : "";
}

}  // namespace

std::optional<Container> find_container(const Peek& peek, std::uint64_t size) {
  const std::string first = sector_at(peek, 0);
  for (const Signature& one : kInFirstSector) {
    if (has_at(first, one.offset, one.bytes)) return one.container;
  }
  const std::string last = size < kSmallSector ? "" : sector_at(peek, size - kSmallSector);
  for (const Signature& one : kInLastSector) {
    if (has_at(last, one.offset, one.bytes)) return one.container;
  }
  return std::nullopt;
}

// Its header is in the second sector. A hybrid image has one for each of several sizes.
std::uint32_t sectors_of_gpt(const Peek& peek) {
  const std::string start = peek(0, 2 * kLargeSector);
  for (std::uint32_t sector = kSmallSector; sector <= kLargeSector; sector *= 2) {
    if (has_at(start, sector, "EFI PART")) return sector;
  }
  return 0;
}

std::uint32_t sectors_of_mbr(const Peek& peek) {
  constexpr std::size_t kFirstStart = 454, kSignature = 510;
  const std::string mbr = sector_at(peek, 0);
  if (!has_at(mbr, kSignature, "\x55\xaa")) return 0;
  std::uint32_t start = 0;
  std::memcpy(&start, &mbr[kFirstStart], sizeof start);
  for (const std::uint64_t sector : {kSmallSector, kLargeSector}) {
    const std::uint64_t offset = le32toh(start) * sector / kLargeSector * kLargeSector;
    if (offset != 0 && peek(offset, kLargeSector).find_first_not_of('\0') != std::string::npos)
      return sector;
  }
  return 0;
}

}  // namespace farblk
