#include "core/page_pipe.h"

#include <fcntl.h>

#include <array>
#include <atomic>

namespace farblk {
namespace {

// Linux gives a user room for 64 such pipes, and makes all further pipes tiny.
constexpr unsigned kMostPagePipes = 32;
std::atomic<unsigned> page_pipes = 0;

}  // namespace

PagePipe::PagePipe() { ++page_pipes; }
PagePipe::~PagePipe() { --page_pipes; }

std::unique_ptr<PagePipe> PagePipe::make() {
  std::array<int, 2> ends{};
  if (page_pipes >= kMostPagePipes || pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0)
    return nullptr;
  std::unique_ptr<PagePipe> pipe(new PagePipe);
  pipe->exit_.reset(ends[0]);
  pipe->entry_.reset(ends[1]);
  return fcntl(ends[1], F_SETPIPE_SZ, kCapacity) < 0 ? nullptr : std::move(pipe);
}

bool PagePipe::fill(int file, std::uint64_t offset, std::size_t length) {
  auto position = static_cast<off64_t>(offset);
  while (held_ < length && !is_spoilt_) {
    const ssize_t count =
        splice(file, &position, entry_.get(), nullptr, length - held_, SPLICE_F_NONBLOCK);
    is_spoilt_ = count <= 0;
    if (count > 0) held_ += count;
  }
  return !is_spoilt_;
}

int PagePipe::send_to(int socket) {
  const ssize_t count = splice(exit_.get(), nullptr, socket, nullptr, held_, SPLICE_F_NONBLOCK);
  if (count < 0) return -errno;
  held_ -= count;
  return static_cast<int>(count);
}

}  // namespace farblk
