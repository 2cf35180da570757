// Preloaded into a program, counts its allocations in the file that FARBLK_ALLOCATIONS names.
#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "core/fd.h"

namespace {

std::atomic<std::uint64_t>* allocations = nullptr;

[[gnu::constructor]] void open_counter() {
  const char* path = secure_getenv("FARBLK_ALLOCATIONS");
  const farblk::Fd file(path != nullptr ? open(path, O_RDWR | O_CLOEXEC) : -1);
  void* memory =
      mmap(nullptr, sizeof *allocations, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory != MAP_FAILED) allocations = static_cast<std::atomic<std::uint64_t>*>(memory);
}

void* counted(void* memory) {
  if (allocations != nullptr) ++*allocations;
  return memory;
}

}  // namespace

// NOLINTBEGIN: the names are glibc's. Its operator new comes through these too.
#pragma GCC visibility push(default)
extern "C" {
void* __libc_malloc(std::size_t);
void* __libc_calloc(std::size_t, std::size_t);
void* __libc_realloc(void*, std::size_t);
void* __libc_memalign(std::size_t, std::size_t);

void* malloc(std::size_t size) noexcept { return counted(__libc_malloc(size)); }
void* calloc(std::size_t count, std::size_t size) noexcept {
  return counted(__libc_calloc(count, size));
}
void* realloc(void* old, std::size_t size) noexcept { return counted(__libc_realloc(old, size)); }
void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return counted(__libc_memalign(alignment, size));
}
}
#pragma GCC visibility pop
// NOLINTEND
