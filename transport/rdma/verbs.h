// Owners for the verbs library's objects, and the errors of making them.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <memory>

#include "core/memory.h"

namespace farblk::rdma {

template <auto Destroy>
struct Destroyer {
  void operator()(auto* object) const { Destroy(object); }
};
template <class T, auto Destroy>
using Owned = std::unique_ptr<T, Destroyer<Destroy>>;

using OpenDevice = Owned<ibv_context, ibv_close_device>;
using Registration = Owned<ibv_mr, ibv_dereg_mr>;
// Bytes of slots that are registered now, over all of a server's listeners.
using RegisteredBytes = std::shared_ptr<std::atomic<std::uint64_t>>;

class DeviceList {
 public:
  DeviceList() : list_(ibv_get_device_list(&count_)) {}
  std::span<ibv_device*> all() const { return {list_.get(), list_ ? std::size_t(count_) : 0}; }

 private:
  int count_ = 0;
  Owned<ibv_device*, ibv_free_device_list> list_;
};

constexpr std::uint32_t bytes_of_mtu(unsigned code) { return 128U << code; }

inline constexpr std::string_view kConnectionEnded = "the RDMA connection ended";

Error no_device(std::string_view action);
Error verbs_error(int code, std::string_view action);
Error closed_by_peer();
// The peer broke the protocol.
Error breach(std::string_view what);

// Returns `object`, or throws with errno if it is null.
template <class T>
T* made(T* object, std::string_view action) {
  if (object == nullptr) throw verbs_error(errno, action);
  return object;
}

void make_nonblocking(int fd);

enum class Access : std::uint8_t { local, remote };
Registration register_memory(ibv_pd* domain, Bytes memory, Access access);
// Memory that a peer can write to. It lives as long as its registration, so that its address never
// comes to mean other pages to us than to the adapter.
struct ExposedRegion {
  ExposedRegion(ibv_pd* domain, std::shared_ptr<const Region> memory)
      : region(std::move(memory)),
        registration(register_memory(domain, region->bytes(), Access::remote)) {}

  std::shared_ptr<const Region> region;
  Registration registration;
};

// Throws, with the limit, the need and the fix, if this process may not register `size` bytes.
void check_locked_memory(std::size_t size);

inline std::uint64_t address_of(ConstBytes bytes) {
  return reinterpret_cast<std::uintptr_t>(bytes.data());
}
inline ibv_sge piece_of(ConstBytes bytes, std::uint32_t local_key) {
  return {address_of(bytes), static_cast<std::uint32_t>(bytes.size()), local_key};
}

// Registered buffers of one size, which the peer cannot address.
class BufferArray {
 public:
  BufferArray(ibv_pd* domain, std::size_t count, std::size_t size)
      : size_(size),
        region_(count * size),
        registration_(register_memory(domain, region_.bytes(), Access::local)) {}

  Bytes operator[](std::size_t index) const {
    return region_.bytes().subspan(index * size_, size_);
  }
  ibv_sge piece(std::size_t index, std::size_t size) const {
    return piece_of((*this)[index].first(size), registration_->lkey);
  }

 private:
  std::size_t size_;
  Region region_;
  Registration registration_;
};

// A share of a server's budget for registered memory.
class Reservation {
 public:
  Reservation(RegisteredBytes total, std::uint64_t size, std::uint64_t limit);  // Throws if over.
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { *total_ -= size_; }

 private:
  RegisteredBytes total_;
  std::uint64_t size_;
};

}  // namespace farblk::rdma
