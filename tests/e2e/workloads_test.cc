// The main job: real tools move real data through a mapping, and every byte is checked.
#include <sys/stat.h>

#include <fstream>

#include "tests/e2e/end_to_end.h"

namespace farblk::e2e {
namespace {

TEST_F(EndToEnd, FioVerifiesSizesFrom512BytesTo32MiB) {
  // One job has only the largest size, so the disk must hold at least one such request.
  const std::uint64_t size = scaled(128 * kMebibyte);
  EXPECT_TRUE(succeeds(start_fio("mixed-sizes", map_new_disk(size), size)));
}

TEST_F(EndToEnd, FioVerifiesWithEverySlotTaken) {
  const std::uint64_t size = scaled(32 * kMebibyte);
  EXPECT_TRUE(succeeds(start_fio("full-queue", map_new_disk(size), size)));
}

TEST_F(EndToEnd, FioVerifiesThroughAShortQueue) {
  const std::uint64_t size = scaled(16 * kMebibyte);
  start_daemon({"--export", "disk=" + make_image("disk", size), "--queue-depth", "8"});
  EXPECT_TRUE(succeeds(start_fio("verify", map("disk"), size)));
}

TEST_F(EndToEnd, FioVerifiesADirectExport) {
  const std::uint64_t size = scaled(16 * kMebibyte);
  EXPECT_TRUE(succeeds(start_fio("full-queue", map_new_disk(size, ",direct"), size)));
}

TEST_F(EndToEnd, SeveralMappingsAtOnceKeepToTheirOwnDisks) {
  const std::uint64_t size = scaled(16 * kMebibyte);
  const Words names = {"a", "b", "c"};
  Words arguments = {"--threads", "2"};
  for (const std::string& name : names) {
    arguments.insert(arguments.end(), {"--export", name + "=" + make_image(name, size + 512)});
  }
  start_daemon(arguments);

  Words uris;
  for (const std::string& name : names) uris.push_back(map(name));
  std::vector<Process*> jobs;
  for (const std::string& uri : uris) jobs.push_back(&start_fio("verify", uri, size));
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::string mark = pattern(512, i);
    EXPECT_EQ(nbd_pwrite(connect_to(uris[i]).get(), mark.data(), mark.size(), size, 0), 0);
    EXPECT_EQ(read_range(path(names[i]), size, 512), mark);
  }
  for (Process* job : jobs) EXPECT_TRUE(succeeds(*job));
}

class Ext4Image : public EndToEnd {
 protected:
  void SetUp() override {
    EndToEnd::SetUp();
    const std::uint64_t size = scaled(64 * kMebibyte);
    ASSERT_EQ(mkdir(path("files").c_str(), 0700), 0);
    for (std::uint64_t length = 1; length < size / 4; length = length * 3 + 1) {
      std::ofstream(path("files/" + std::to_string(length))) << pattern(length, length);
    }
    ASSERT_TRUE(succeeds({"mkfs.ext4", "-q", "-d", path("files"), make_image("original", size)}));
    // Old contents, which the image's holes must replace.
    std::ofstream(path("disk")) << std::string(size, 'x');
    start_daemon({"--export", "disk=" + path("disk")});
    uri_ = map("disk");
  }

  void expect_intact_copies() {
    EXPECT_TRUE(succeeds({"cmp", path("original"), path("disk")}));
    EXPECT_TRUE(succeeds({"cmp", path("original"), path("copy")}));
    EXPECT_TRUE(succeeds({"e2fsck", "-fn", path("copy")}));
  }

  std::string uri_;
};

TEST_F(Ext4Image, ComesBackIdenticalThroughNbdcopy) {
  ASSERT_TRUE(succeeds({"nbdcopy", "--flush", path("original"), uri_}));
  ASSERT_TRUE(succeeds({"nbdcopy", uri_, path("copy")}));
  expect_intact_copies();
}

TEST_F(Ext4Image, ComesBackIdenticalThroughQemuImg) {
  ASSERT_TRUE(succeeds({"qemu-img", "convert", "-n", "-fraw", "-Oraw", path("original"), uri_}));
  EXPECT_TRUE(succeeds({"qemu-img", "compare", "-fraw", "-Fraw", path("original"), uri_}));
  ASSERT_TRUE(succeeds({"qemu-img", "convert", "-fraw", "-Oraw", uri_, path("copy")}));
  expect_intact_copies();
}

}  // namespace
}  // namespace farblk::e2e
