#include "vhost/load_client.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <bit>
#include <numeric>

#include "block/completer.h"
#include "block/sectors.h"
#include "core/net/socket.h"
#include "core/text.h"
#include "vhost/channel.h"
#include "vhost/ring_layout.h"
#include "vhost/shared_file.h"

namespace farblk::vhost {

namespace {

// The peer's side of the messages.
class BackEnd {
 public:
  explicit BackEnd(const std::string& path)
      : action_("cannot open " + printable(path)),
        channel_(Fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0))) {
    const auto address = SocketAddress::of_unix_path(path);
    if (connect(socket(), address.get(), address.size()) != 0) {
      throw Error(errno, action_, {}, "check the path, and that the back-end runs");
    }
  }

  int socket() const { return channel_.socket(); }

  void tell(Request request) { channel_.send(static_cast<std::uint32_t>(request), 0, {}); }
  template <class Layout>
  void tell(Request request, const Layout& payload, int file = -1) {
    channel_.send(static_cast<std::uint32_t>(request), 0, layout_bytes(payload), file);
  }

  Message ask(Request request, ConstBytes payload = {}) {
    constexpr int kPatienceMilliseconds = 10'000;
    channel_.send(static_cast<std::uint32_t>(request), 0, payload);
    for (Message answer;;) {
      const Channel::Input input = channel_.receive(answer);
      if (input == Channel::Input::message) return answer;
      if (input == Channel::Input::closed) {
        throw Error(ECONNRESET, action_, "the back-end closed the connection",
                    "see its log; it may be serving a virtual machine");
      }
      pollfd readable{.fd = socket(), .events = POLLIN};
      if (poll(&readable, 1, kPatienceMilliseconds) == 0) throw Error(ETIMEDOUT, action_);
    }
  }

  // Agrees on `needed`, and on as much of `welcome` as it has.
  std::uint64_t negotiate(Request get, Request set, std::uint64_t needed, std::uint64_t welcome) {
    const auto offered = ask(get).read<std::uint64_t>();
    if ((needed & ~offered) != 0) {
      throw Error(ENOTSUP, action_,
                  fmt::format("the back-end lacks the features {:#x}", needed & ~offered));
    }
    tell(set, needed | (welcome & offered));
    return needed | (welcome & offered);
  }

 private:
  std::string action_;
  Channel channel_;
};

// It uses the ring as Linux's driver does: an indirect table per request, and the event index.
class LoadClient final : public Disk {
 public:
  LoadClient(SystemLoop& loop, const std::string& socket, std::uint32_t depth,
             std::size_t memory_size)
      : back_end_(socket),
        ring_{.size = std::bit_ceil(std::max(depth, 128U))},
        file_(make_memory_file("farblk-bench", kControlSize + memory_size)),
        memory_(file_, {kControlSize + memory_size}, "the benchmark's memory"),
        arena_(memory_.bytes().subspan(kControlSize)),
        pending_(ring_.size),
        free_heads_(ring_.size),
        completer_(loop),
        kicking_(loop, [this] { kick(); }),
        call_watcher_(loop, [this](int) { on_called(); }),
        hang_up_watcher_(loop, [this](int) { fail(ECONNRESET); }) {
    std::iota(free_heads_.rbegin(), free_heads_.rend(), 0);
    const std::uint64_t protocol = learn_about_disk();
    start_ring((protocol & kInflightArea) != 0);
    call_watcher_.watch(call_.get(), POLLIN);
    hang_up_watcher_.watch(back_end_.socket(), POLLRDHUP);
  }

  Geometry geometry() const override { return geometry_; }
  Arena* arena() override { return &arena_; }

  void submit(Io& io) override {
    const std::uint32_t type = io.kind == IoKind::read    ? VIRTIO_BLK_T_IN
                               : io.kind == IoKind::write ? VIRTIO_BLK_T_OUT
                                                          : VIRTIO_BLK_T_FLUSH;
    if (failure_ != 0) return completer_.finish_later(io, failure_);
    if (type == VIRTIO_BLK_T_FLUSH && io.kind != IoKind::flush)
      return completer_.finish_later(io, ENOTSUP);
    if (io.length > longest_segment_ * most_segments_) return completer_.finish_later(io, EMSGSIZE);
    FARBLK_CHECK(!free_heads_.empty());
    const std::uint16_t head = free_heads_.back();
    free_heads_.pop_back();
    pending_[head] = &io;

    Slot& slot = control().slots[head];
    slot.header = {.type = htole32(type), .sector = htole64(io.offset / kSectorUnit)};
    slot.status = VIRTIO_BLK_S_IOERR;
    std::uint16_t count = 0;
    const auto add = [&](const void* data, std::uint64_t length, std::uint16_t flags) {
      slot.table[count] = describe(data, length, flags, count + 1);
      ++count;
    };
    add(&slot.header, sizeof slot.header, VRING_DESC_F_NEXT);
    for (std::uint64_t at = 0; at < io.length; at += longest_segment_) {
      add(io.data + at, std::min(longest_segment_, io.length - at),
          VRING_DESC_F_NEXT | (io.kind == IoKind::read ? VRING_DESC_F_WRITE : 0));
    }
    add(&slot.status, 1, VRING_DESC_F_WRITE);
    control().descriptors[head] =
        describe(&slot.table, count * sizeof(vring_desc), VRING_DESC_F_INDIRECT, 0);
    ring_.available_head(next_available_++).store(head);
    kicking_.schedule();
  }

 private:
  static constexpr std::uint32_t kMostDataSegments = 126;

  struct Slot {
    virtio_blk_outhdr header;
    alignas(vring_desc) std::uint8_t status;
    std::array<vring_desc, kMostDataSegments + 2> table;
  };
  // The start of the guest's memory. The arena follows.
  struct Control {
    alignas(kPageSize) std::array<vring_desc, kDeepestLoad> descriptors;
    std::array<std::byte, kPageSize> available;
    std::array<std::byte, 3 * kPageSize> used;
    std::array<Slot, kDeepestLoad> slots;
  };
  static constexpr std::size_t kControlSize = sizeof(Control);

  Control& control() const { return *reinterpret_cast<Control*>(memory_.bytes().data()); }
  // Guest addresses and the peer's are both offsets into the file.
  std::uint64_t address_of(const void* place) const {
    return static_cast<const std::byte*>(place) - memory_.bytes().data();
  }
  vring_desc describe(const void* data, std::uint32_t length, std::uint16_t flags,
                      std::uint16_t next) const {
    return {htole64(address_of(data)), htole32(length), htole16(flags), htole16(next)};
  }

  // Returns the protocol features.
  std::uint64_t learn_about_disk() {
    back_end_.tell(Request::set_owner);
    const std::uint64_t features = back_end_.negotiate(
        Request::get_features, Request::set_features,
        kHasProtocolFeatures | bit(VIRTIO_F_VERSION_1) | bit(VIRTIO_RING_F_INDIRECT_DESC) |
            bit(VIRTIO_RING_F_EVENT_IDX) | bit(VIRTIO_BLK_F_BLK_SIZE) | bit(VIRTIO_BLK_F_SEG_MAX),
        bit(VIRTIO_BLK_F_FLUSH) | bit(VIRTIO_BLK_F_RO) | bit(VIRTIO_BLK_F_SIZE_MAX));
    const std::uint64_t protocol = back_end_.negotiate(
        Request::get_protocol_features, Request::set_protocol_features, kHasConfig, kInflightArea);
    // Only the first fields, since back-ends refuse to give more than they know of.
    constexpr std::uint32_t kSize = offsetof(virtio_blk_config, physical_block_exp);
    struct Query {
      ConfigHeader header{.size = kSize};
      std::array<std::byte, kSize> room{};
    };
    const auto answer = back_end_.ask(Request::get_config, layout_bytes(Query())).read<Query>();
    virtio_blk_config config{};
    std::memcpy(&config, answer.room.data(), kSize);
    geometry_ = {.size = le64toh(config.capacity) * kSectorUnit,
                 .block_size = std::max(std::bit_floor(le32toh(config.blk_size)), kSectorUnit),
                 .read_only = (features & bit(VIRTIO_BLK_F_RO)) != 0};
    if (config.size_max != 0) longest_segment_ = le32toh(config.size_max);
    most_segments_ = std::min(le32toh(config.seg_max), kMostDataSegments);
    return protocol;
  }

  void start_ring(bool tracks_requests) {
    if (!kick_ || !call_) throw Error(errno, "cannot make an eventfd");
    if (tracks_requests) {
      const InflightShape wanted{.queues = 1, .ring_size = static_cast<std::uint16_t>(ring_.size)};
      Message area = back_end_.ask(Request::get_inflight_area, layout_bytes(wanted));
      back_end_.tell(Request::set_inflight_area, area.read<InflightShape>(),
                     area.take_file().get());
    }
    const struct {
      MemoryTableHeader header;
      MemoryRegion region;
    } table{{.count = 1}, {.size = memory_.bytes().size()}};
    back_end_.tell(Request::set_memory_table, table, file_.get());
    ring_.available = control().available.data();
    ring_.used = control().used.data();
    back_end_.tell(Request::set_ring_size, RingValue{0, ring_.size});
    back_end_.tell(Request::set_ring_base, RingValue{0, 0});
    back_end_.tell(Request::set_ring_addresses,
                   RingAddresses{.descriptors = address_of(&control().descriptors),
                                 .used = address_of(ring_.used),
                                 .available = address_of(ring_.available)});
    back_end_.tell(Request::set_ring_call, std::uint64_t{0}, call_.get());
    back_end_.tell(Request::set_ring_kick, std::uint64_t{0}, kick_.get());
    back_end_.tell(Request::enable_ring, RingValue{0, 1});
    back_end_.ask(Request::get_features);  // Its answer shows that all the above was accepted.
  }

  void kick() {
    const std::uint16_t before = ring_.available_index().load();
    ring_.available_index().store_before_reading(next_available_);
    if (vring_need_event(ring_.available_event().load(), next_available_, before) != 0)
      eventfd_write(kick_.get(), 1);
  }

  void on_called() {
    while (failure_ == 0) {
      if (next_used_ == ring_.used_index().load()) {
        ring_.used_event().store_before_reading(next_used_);
        if (next_used_ == ring_.used_index().load()) return;
      }
      const std::uint32_t head = le32toh(ring_.used_entry(next_used_++).id);
      if (head >= ring_.size || pending_[head] == nullptr) return fail(EPROTO);
      free_heads_.push_back(head);
      std::exchange(pending_[head], nullptr)
          ->finish(control().slots[head].status == VIRTIO_BLK_S_OK ? 0 : EIO);
    }
  }

  void fail(int error) {
    failure_ = error;
    for (Io*& io : pending_) {
      if (io != nullptr) completer_.finish_later(*std::exchange(io, nullptr), error);
    }
  }

  BackEnd back_end_;
  RingLayout ring_;
  Fd file_;
  SharedFile memory_;
  Arena arena_;
  Fd kick_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)}, call_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Geometry geometry_;
  std::uint64_t longest_segment_ = kMaxTransfer, most_segments_ = 1;
  std::vector<Io*> pending_;  // By head.
  std::vector<std::uint16_t> free_heads_;
  std::uint16_t next_available_ = 0, next_used_ = 0;
  int failure_ = 0;
  Completer completer_;
  Task kicking_;
  EdgeWatcher call_watcher_;
  FdWatcher hang_up_watcher_;
};

}  // namespace

std::unique_ptr<Disk> connect_load_client(SystemLoop& loop, const std::string& socket,
                                          std::uint32_t depth, std::size_t memory_size) {
  return std::make_unique<LoadClient>(loop, socket, depth, memory_size);
}

}  // namespace farblk::vhost
