// Runs in a virtual machine: writes to /dev/vda from several threads, and checks all that it reads
// back. It prints "rounds N size BYTES" as it goes, and "FAILED" at the first fault.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <random>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t kWriters = 8, kBlocksEach = 256, kLongestRun = 8, kBuffersEach = 64;
constexpr std::size_t kBlockSize = 4096;

struct alignas(kBlockSize) Block {
  std::array<std::uint64_t, kBlockSize / sizeof(std::uint64_t)> words;
};
using Run = std::array<Block, kLongestRun>;

std::atomic<std::uint64_t> rounds = 0;

void require(bool condition, const char* what) {
  if (condition) return;
  std::printf("FAILED: %s (errno %d)\n", what, errno);
  _exit(1);
}

// Each block is filled with one number, which no other write has used.
class Writer {
 public:
  Writer(int disk, std::size_t number)
      : disk_(disk),
        first_byte_(number * kBlocksEach * kBlockSize),
        stamp_(number << 48),
        random_(number) {}

  void run() {
    for (std::size_t round = 0;; ++round) {
      write_some();
      if (round % 16 == 0) require(fdatasync(disk_) == 0, "a flush");
      check_and_read_again(round % kBuffersEach);
      ++rounds;
    }
  }

 private:
  std::size_t pick_block() { return random_() % (kBlocksEach - kLongestRun); }
  off_t offset_of(std::size_t block) const { return first_byte_ + block * kBlockSize; }

  void write_some() {
    const std::size_t first = pick_block(), count = 1 + random_() % kLongestRun;
    for (std::size_t i = 0; i < count; ++i) source_[i].words.fill(on_disk_[first + i] = ++stamp_);
    const auto size = static_cast<ssize_t>(count * kBlockSize);
    require(pwrite(disk_, source_.data(), size, offset_of(first)) == size, "a write");
  }

  // Only the disk ever writes to these buffers, and they are checked long after it did. So a
  // migration that is not told of a read into one of them is found out.
  void check_and_read_again(std::size_t buffer) {
    for (std::size_t i = 0; i < kLongestRun; ++i) {
      for (const std::uint64_t word : buffers_[buffer][i].words) {
        require(word == expected_[buffer][i], "a read gave other data than was written");
      }
    }
    const std::size_t first = pick_block();
    require(pread(disk_, &buffers_[buffer], sizeof(Run), offset_of(first)) == sizeof(Run),
            "a read");
    for (std::size_t i = 0; i < kLongestRun; ++i) expected_[buffer][i] = on_disk_[first + i];
  }

  Run source_{};
  std::array<Run, kBuffersEach> buffers_{};
  std::array<std::array<std::uint64_t, kLongestRun>, kBuffersEach> expected_{};
  std::array<std::uint64_t, kBlocksEach> on_disk_{};
  int disk_;
  std::uint64_t first_byte_, stamp_;
  std::minstd_rand random_;
};

}  // namespace

int main() {
  (void)std::setvbuf(stdout, nullptr, _IONBF, 0);
  const int disk = open("/dev/vda", O_RDWR | O_DIRECT);
  require(disk >= 0, "opening /dev/vda");
  for (std::size_t number = 0; number < kWriters; ++number) {
    std::thread([disk, number] { std::make_unique<Writer>(disk, number)->run(); }).detach();
  }
  // The last block gets the disk's size, which shows the host that the guest can reach it.
  for (Block last{};; usleep(100'000)) {
    const off_t size = lseek(disk, 0, SEEK_END);
    if (last.words[0] != static_cast<std::uint64_t>(size)) {
      last.words.fill(size);
      require(pwrite(disk, &last, sizeof last, size - sizeof last) == sizeof last,
              "the last block");
    }
    std::printf("rounds %lu size %ld\n", rounds.load(), size);
  }
}
