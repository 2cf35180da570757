// What block/disk.h promises, on every implementation.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <filesystem>
#include <random>

#include "tests/contract/subjects.h"

namespace farblk::contract {

void PrintTo(const SubjectKind& kind, std::ostream* out) { *out << kind.name; }

namespace {

constexpr std::uint64_t kMiB = 1 << 20, kGiB = 1 << 30;
constexpr std::uint64_t kDiskSize = 5 * kGiB;  // Sparse, and past what 32 bits can address.

std::string noise(std::size_t length, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  // A prime period, so that data in the wrong place never matches.
  std::string period(std::min<std::size_t>(length, 65521), '\0');
  for (char& c : period) c = static_cast<char>(random() | 1);
  std::string text;
  while (text.size() < length) text.append(period, 0, length - text.size());
  return text;
}

// Printing megabytes would hide the failure.
#define EXPECT_SAME_BYTES(a, b) EXPECT_TRUE((a) == (b))

class ImageFile final : public Backing {
 public:
  std::string stored(std::uint64_t offset, std::uint64_t length) override {
    std::string text(length, '\0');
    EXPECT_EQ(pread(file.get(), text.data(), length, offset), static_cast<ssize_t>(length));
    return text;
  }
  std::uint64_t allocated_bytes() override {
    struct stat status{};
    fstat(file.get(), &status);
    return status.st_blocks * 512;
  }
  void cut_short(std::uint64_t size) override { EXPECT_EQ(ftruncate(file.get(), size), 0); }

  Fd file;
};

class DiskContract : public testing::TestWithParam<SubjectKind> {
 protected:
  struct Call : Io {
    int answers = 0;
    Bytes buffer;
    std::array<Extent, 8> room;
  };

  void SetUp() override {
    folder_ = std::string(GetParam().in_memory ? "/dev/shm" : "/var/tmp") + "/farblk-XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    image_.file.reset(open((folder_ + "/image").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    ASSERT_EQ(ftruncate(image_.file.get(), kDiskSize), 0);
    open_subject(false);
  }
  void TearDown() override {
    for (const Call& call : calls_) EXPECT_EQ(call.answers, 1);
    subject_.reset();
    std::filesystem::remove_all(folder_);
  }
  void open_subject(bool read_only) {
    subject_.reset();
    std::filesystem::remove(folder_ + "/pid");
    std::filesystem::remove(folder_ + "/socket");
    subject_ = GetParam().make({loop_, folder_, folder_ + "/image", read_only});
  }

  Disk& disk() { return subject_->disk(); }
  Arena& arena() { return disk().arena() != nullptr ? *disk().arena() : own_arena_; }
  std::uint64_t block() { return disk().geometry().block_size; }

  Call& prepare(IoKind kind, std::uint64_t offset, std::uint64_t length) {
    Call& call = calls_.emplace_back();
    call.kind = kind;
    call.offset = offset;
    call.length = length;
    call.extents = call.room;
    call.done = [](Io& io) { ++static_cast<Call&>(io).answers; };
    if (kind == IoKind::read || kind == IoKind::write) {
      call.buffer = arena().allocate(length);
      call.data = call.buffer.data();
      std::memset(call.data, 0xee, length);
    }
    return call;
  }
  Call& prepare_write(std::uint64_t offset, std::string_view text) {
    Call& call = prepare(IoKind::write, offset, text.size());
    std::memcpy(call.data, text.data(), text.size());
    return call;
  }
  Call& start(Call& call) {
    EXPECT_EQ(validate(call, disk().geometry()), 0);
    disk().submit(call);
    EXPECT_EQ(call.answers, 0) << "answered inside submit()";
    return call;
  }
  // The buffer stays readable until the next prepare().
  int finish(Call& call) {
    FARBLK_CHECK(loop_.run_until([&] { return call.answers > 0; }, std::chrono::seconds(150)));
    if (!call.buffer.empty()) arena().release(call.buffer);
    return call.error;
  }
  int run(Call& call) { return finish(start(call)); }
  int run(IoKind kind, std::uint64_t offset = 0, std::uint64_t length = 0) {
    return run(prepare(kind, offset, length));
  }
  void write(std::uint64_t offset, std::string_view text) {
    EXPECT_EQ(run(prepare_write(offset, text)), 0);
  }
  std::string read(std::uint64_t offset, std::uint64_t length) {
    Call& call = prepare(IoKind::read, offset, length);
    EXPECT_EQ(run(call), 0);
    return std::string(text_of({call.data, length}));
  }
  Backing& backing() {
    Backing* own = subject_->own_backing();
    return own != nullptr ? *own : image_;
  }

  // Neighbours of one kind are joined.
  std::vector<Extent> map(std::uint64_t offset, std::uint64_t length, std::size_t room) {
    std::vector<Extent> extents;
    for (std::uint64_t covered = 0; covered < length;) {
      Call& call = prepare(IoKind::extents, offset + covered, std::min(length - covered, 2 * kGiB));
      call.extents = call.extents.first(room);
      FARBLK_CHECK(run(call) == 0 && !call.extents.empty() && call.extents.size() <= room);
      for (const Extent& extent : call.extents) {
        covered += extent.length;
        FARBLK_CHECK(extent.length > 0 && offset + covered <= call.offset + call.length);
        if (!extents.empty() && extents.back().zero == extent.zero) {
          extents.back().length += extent.length;
        } else {
          extents.push_back(extent);
        }
      }
    }
    return extents;
  }

 private:
  ImageFile image_;
  std::string folder_;
  SystemLoop loop_;
  Region memory_{2 * std::size_t{kMaxTransfer}};
  Arena own_arena_{memory_.bytes()};
  std::deque<Call> calls_;
  std::unique_ptr<Subject> subject_;
};

TEST_P(DiskContract, DataOfAnySizeLandsWhereItWasSent) {
  ASSERT_EQ(disk().geometry().size, kDiskSize);
  EXPECT_FALSE(disk().geometry().read_only);
  const std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges{
      {0, block()},
      {5 * block(), 3 * block()},
      {kMiB + block(), 128 * 1024 + block()},
      {4 * kGiB - block(), 2 * block()},
      {kGiB, kMaxTransfer},
      {kDiskSize - block(), block()}};
  for (const auto& [offset, length] : ranges) write(offset, noise(length, offset));
  EXPECT_EQ(run(IoKind::flush), 0);
  for (const auto& [offset, length] : ranges) {
    EXPECT_SAME_BYTES(read(offset, length), noise(length, offset)) << offset;
    EXPECT_SAME_BYTES(backing().stored(offset, length), noise(length, offset)) << offset;
  }
  EXPECT_SAME_BYTES(read(block(), 4 * block()), std::string(4 * block(), '\0'));
}

TEST_P(DiskContract, NeighboursInFlightTogetherAllSurvive) {
  constexpr std::uint64_t kCount = 300;  // More than a session has slots, or a ring entries.
  const std::uint64_t length = std::max<std::uint64_t>(block(), 512);
  const std::string expected = noise(kCount * length, 1);
  std::vector<Call*> calls;
  for (std::uint64_t i = 0; i < kCount; ++i) {
    Call& call = prepare_write(i * length, std::string_view(expected).substr(i * length, length));
    call.fua = i % 50 == 0;
    calls.push_back(&start(call));
    if (i % 100 == 0) calls.push_back(&start(prepare(IoKind::flush, 0, 0)));
  }
  for (Call* call : calls) EXPECT_EQ(finish(*call), 0);
  EXPECT_SAME_BYTES(read(0, expected.size()), expected);
}

TEST_P(DiskContract, RandomRangesAgreeWithAModel) {
  constexpr std::uint64_t kSeed = 11, kSector = 512, kSectors = 1500;
  SCOPED_TRACE("seed " + std::to_string(kSeed));
  std::mt19937_64 random(kSeed);
  const std::uint64_t unit = std::max(block(), kSector);
  std::string expected(kSectors * unit, '\0');
  for (int round = 0; round < 60; ++round) {
    const std::uint64_t offset = random() % (kSectors / 2) * unit;
    const std::uint64_t length = (1 + random() % (round % 4 == 0 ? kSectors / 2 : 20)) * unit;
    const int choice = static_cast<int>(random() % 4);
    if (choice == 0) {
      EXPECT_EQ(run(IoKind::zero, offset, length), 0);
      expected.replace(offset, length, length, '\0');
    } else if (choice == 1) {
      EXPECT_SAME_BYTES(read(offset, length), expected.substr(offset, length)) << round;
      EXPECT_EQ(run(IoKind::prefetch, offset, length), 0);
      EXPECT_FALSE(map(offset, length, 2).empty());
    } else {
      EXPECT_EQ(run(choice == 2 ? IoKind::trim : IoKind::prefetch, offset, length), 0);
      write(offset, expected.replace(offset, length, noise(length, round)).substr(offset, length));
    }
  }
  EXPECT_SAME_BYTES(read(0, expected.size()), expected);
}

TEST_P(DiskContract, ZeroingClearsExactlyItsRange) {
  for (const bool no_hole : {false, true}) {
    std::string expected = noise(2 * kMiB, 2);
    write(0, expected);
    Call& call = prepare(IoKind::zero, 3 * block(), kMiB + block());
    call.no_hole = call.fua = no_hole;
    EXPECT_EQ(run(call), 0);
    expected.replace(call.offset, call.length, call.length, '\0');
    EXPECT_SAME_BYTES(read(0, expected.size()), expected) << no_hole;
    EXPECT_TRUE(!no_hole || backing().allocated_bytes() >= expected.size());
  }
}

TEST_P(DiskContract, FastZeroingWorksOrChangesNothing) {
  const std::string before = noise(kMiB, 3);
  write(0, before);
  Call& call = prepare(IoKind::zero, 0, kMiB);
  call.fast_only = true;
  const int error = run(call);
  EXPECT_EQ(error, GetParam().zeroes_fast ? 0 : ENOTSUP);
  EXPECT_SAME_BYTES(read(0, kMiB), error == 0 ? std::string(kMiB, '\0') : before);
}

TEST_P(DiskContract, AHugeTrimFreesSpaceAndSparesItsNeighbours) {
  const std::string data = noise(kMiB, 4);
  for (const std::uint64_t offset : {0 * kGiB, 1 * kGiB, 4 * kGiB, kDiskSize - kMiB}) {
    write(offset, data);
  }
  EXPECT_EQ(run(IoKind::trim, kMiB, kDiskSize - 2 * kMiB), 0);
  EXPECT_EQ(backing().allocated_bytes() < 3 * kMiB, GetParam().frees_space);
  EXPECT_EQ(run(IoKind::prefetch, 0, 2 * kMiB), 0);
  EXPECT_SAME_BYTES(read(0, kMiB), data);
  EXPECT_SAME_BYTES(read(kDiskSize - kMiB, kMiB), data);
}

TEST_P(DiskContract, ExtentsTellDataFromHoles) {
  write(2 * kMiB, noise(2 * kMiB, 5));
  write(4 * kGiB, noise(2 * kMiB, 6));
  for (const std::size_t room : {1, 8}) {
    std::vector<std::pair<std::uint64_t, bool>> found;
    for (const Extent& extent : map(kMiB, kDiskSize - kMiB, room)) {
      found.emplace_back(extent.length, extent.zero);
    }
    const decltype(found) sparse{{kMiB, true},
                                 {2 * kMiB, false},
                                 {4 * kGiB - 4 * kMiB, true},
                                 {2 * kMiB, false},
                                 {kGiB - 2 * kMiB, true}};
    const decltype(found) unknown{{kDiskSize - kMiB, false}};
    EXPECT_EQ(found, GetParam().sees_holes ? sparse : unknown);
  }
}

TEST_P(DiskContract, AReadThatComesUpShortFails) {
  write(0, noise(kMiB, 7));
  Call& call = prepare(IoKind::read, 0, kMiB);  // It was valid when it was made.
  backing().cut_short(kMiB / 2);
  disk().submit(call);
  EXPECT_NE(finish(call), 0);
  EXPECT_SAME_BYTES(read(0, kMiB / 2), noise(kMiB, 7).substr(0, kMiB / 2));
}

TEST_P(DiskContract, AReadOnlyDiskSaysSoAndReads) {
  write(0, noise(kMiB, 8));
  open_subject(true);
  EXPECT_TRUE(disk().geometry().read_only);
  EXPECT_SAME_BYTES(read(0, kMiB), noise(kMiB, 8));
  EXPECT_EQ(run(IoKind::flush), 0);
}

INSTANTIATE_TEST_SUITE_P(Every, DiskContract, testing::ValuesIn(subject_kinds()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace farblk::contract
