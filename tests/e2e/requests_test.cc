// Single requests from libnbd, each checked against the exported file itself.
#include <sys/stat.h>

#include "tests/e2e/end_to_end.h"

namespace farblk::e2e {
namespace {

void write_to(const NbdHandle& nbd, const std::string& data, std::uint64_t offset,
              std::uint32_t flags = 0) {
  ASSERT_EQ(nbd_pwrite(nbd.get(), data.data(), data.size(), offset, flags), 0) << nbd_get_error();
}

std::string read_from(const NbdHandle& nbd, std::uint64_t offset, std::size_t length) {
  std::string data(length, '?');
  EXPECT_EQ(nbd_pread(nbd.get(), data.data(), length, offset, 0), 0) << nbd_get_error();
  return data;
}

std::uint64_t allocated_bytes(const std::string& path) {
  struct stat status{};
  EXPECT_EQ(stat(path.c_str(), &status), 0);
  return status.st_blocks * 512;
}

// Buffers are compared with EXPECT_TRUE, which does not print megabytes when they differ.
TEST_F(EndToEnd, RequestsOnEitherSideOfASlotsSizeLandInPlace) {
  const NbdHandle nbd = connect_to(map_new_disk(40 * kMebibyte));
  EXPECT_EQ(nbd_get_size(nbd.get()), 40 * kMebibyte);
  constexpr std::uint64_t kSlot = 128 * kKibibyte;
  std::uint64_t offset = 0;
  for (const std::uint64_t length :
       {kKibibyte / 2, kSlot - 512, kSlot, kSlot + 512, 3 * kSlot, 32 * kMebibyte}) {
    offset += 512;
    const std::string data = pattern(length, length);
    write_to(nbd, data, offset);
    EXPECT_TRUE(read_range(path("disk"), offset, length) == data) << length;
    EXPECT_TRUE(read_from(nbd, offset, length) == data) << length;
  }
}

TEST_F(EndToEnd, FlushFuaTrimAndZeroTakeEffect) {
  const NbdHandle nbd = connect_to(map_new_disk(4 * kMebibyte));
  std::string expected = pattern(4 * kMebibyte, 1);
  write_to(nbd, expected, 0, LIBNBD_CMD_FLAG_FUA);

  ASSERT_EQ(nbd_zero(nbd.get(), kMebibyte, 512, 0), 0) << nbd_get_error();
  expected.replace(512, kMebibyte, kMebibyte, '\0');
  ASSERT_EQ(nbd_flush(nbd.get(), 0), 0) << nbd_get_error();
  EXPECT_TRUE(read_range(path("disk"), 0, expected.size()) == expected);

  const std::uint64_t before = allocated_bytes(path("disk"));
  ASSERT_EQ(nbd_trim(nbd.get(), 2 * kMebibyte, 2 * kMebibyte, 0), 0) << nbd_get_error();
  EXPECT_LT(allocated_bytes(path("disk")), before - kMebibyte);
  EXPECT_TRUE(read_from(nbd, 0, 2 * kMebibyte) == expected.substr(0, 2 * kMebibyte));
}

TEST_F(EndToEnd, ARequestOutOfRangeFailsAndTheConnectionLivesOn) {
  const NbdHandle nbd = connect_to(map_new_disk(kMebibyte));
  nbd_set_strict_mode(nbd.get(), 0);
  std::string data = pattern(1024, 2);
  for (const std::uint64_t offset : {kMebibyte - 512, kMebibyte, ~std::uint64_t{511}}) {
    EXPECT_EQ(nbd_pread(nbd.get(), data.data(), data.size(), offset, 0), -1);
    EXPECT_EQ(nbd_get_errno(), EINVAL);
    data = pattern(1024, 2);
    EXPECT_EQ(nbd_pwrite(nbd.get(), data.data(), data.size(), offset, 0), -1);
    EXPECT_EQ(nbd_get_errno(), ENOSPC);
  }
  EXPECT_TRUE(read_from(nbd, 0, kMebibyte) == std::string(kMebibyte, '\0'));
  EXPECT_EQ(read_range(path("disk"), kMebibyte, 1), "");
}

TEST_F(EndToEnd, AReadOnlyExportRefusesChangesAndTheConnectionLivesOn) {
  start_daemon({"--export", "disk=" + make_image("disk", kMebibyte) + ",ro"});
  const NbdHandle nbd = connect_to(map("disk", {"--read-only"}));
  EXPECT_EQ(nbd_is_read_only(nbd.get()), 1);
  nbd_set_strict_mode(nbd.get(), 0);
  const std::string data = pattern(512, 3);
  EXPECT_EQ(nbd_pwrite(nbd.get(), data.data(), data.size(), 0, 0), -1);
  EXPECT_EQ(nbd_get_errno(), EPERM);
  EXPECT_EQ(read_from(nbd, 0, 512), std::string(512, '\0'));
}

TEST_F(EndToEnd, ListNamesEveryExport) {
  start_daemon({"--export", "first=" + make_image("a", kMebibyte), "--export",
                "second=" + make_image("b", kMebibyte)});
  Process& list = start({program("farblk"), "list", daemon_uri()});
  ASSERT_TRUE(succeeds(list));
  EXPECT_NE(list.output().find("first"), std::string::npos);
  EXPECT_NE(list.output().find("second"), std::string::npos);
}

}  // namespace
}  // namespace farblk::e2e
