#include "nbd/load_client.h"

#include <array>
#include <bit>

#include "block/completer.h"
#include "core/net/blocking_socket.h"
#include "core/net/stream.h"
#include "core/text.h"
#include "nbd/wire.h"

namespace farblk::nbd {
namespace {

// The client's side of negotiation, on a socket that blocks.
class ClientHandshake {
 public:
  explicit ClientHandshake(const Uri& uri) : socket(uri, "cannot open " + uri.to_string()) {
    const auto greeting = socket.receive<Greeting>();
    if (greeting.magic != kGreetingMagic || greeting.option_magic != kOptionMagic ||
        (greeting.flags & kFixedNewstyle) == 0) {
      throw Error(EPROTO, socket.action(), "the server does not speak fixed newstyle NBD");
    }
    socket.send(as_wire(Be32(kFixedNewstyle)));
    ask_for(uri.path);
    while (take_reply()) {
    }
  }

  BlockingSocket socket;
  Geometry geometry;

 private:
  void ask_for(const std::string& name) {
    const auto length = static_cast<std::uint32_t>(sizeof(Be32) + name.size() + 2 * sizeof(Be16));
    socket.send(
        as_wire(OptionHeader{kOptionMagic, static_cast<std::uint32_t>(Option::go), length}));
    socket.send(as_wire(Be32(name.size())));
    socket.send(bytes_of(name));
    socket.send(as_wire(std::array<Be16, 2>{1, kInfoBlockSize}));
  }

  // Returns whether another reply follows.
  bool take_reply() {
    const auto header = socket.receive<OptionReplyHeader>();
    if (header.magic != kOptionReplyMagic || header.length > 2 * kMaxStringSize) {
      throw Error(EPROTO, socket.action(), "the server's answer is malformed");
    }
    std::vector<std::byte> data(header.length);
    socket.receive_into(data);
    if ((header.type & kReplyIsError) != 0) {
      throw Error(ENOENT, socket.action(), "the server refused: " + printable(text_of(data)),
                  "check the export's name");
    }
    const auto type = static_cast<OptionReply>(header.type.value());
    if (type == OptionReply::info && data.size() >= sizeof(Be16)) {
      take_info(from_wire<Be16>(data), ConstBytes(data).subspan(sizeof(Be16)));
    }
    return type != OptionReply::ack;
  }

  void take_info(std::uint16_t type, ConstBytes data) {
    if (type == kInfoExport && data.size() == sizeof(ExportInfo)) {
      const auto info = from_wire<ExportInfo>(data);
      geometry.size = info.size;
      geometry.read_only = (info.flags & kReadOnly) != 0;
      geometry.rotational = (info.flags & kRotational) != 0;
    } else if (type == kInfoBlockSize && data.size() == sizeof(BlockSizeInfo)) {
      const std::uint32_t minimum = from_wire<BlockSizeInfo>(data).minimum;
      if (std::has_single_bit(minimum)) geometry.block_size = minimum;
    }
  }
};

class LoadClient final : public Disk, private Stream::Handler {
 public:
  LoadClient(SystemLoop& loop, Fd socket, const Geometry& geometry)
      : geometry_(geometry), completer_(loop), stream_(loop, {std::move(socket)}, *this) {}

  ~LoadClient() override {
    if (!stream_.is_open() || stream_.unsent_bytes() != 0) return;
    const RequestHeader goodbye{kRequestMagic, 0, static_cast<std::uint16_t>(Command::disconnect)};
    send(stream_.socket(), &goodbye, sizeof goodbye, MSG_NOSIGNAL | MSG_DONTWAIT);
  }

  Geometry geometry() const override { return geometry_; }

  void submit(Io& io) override {
    const bool is_flush = io.kind == IoKind::flush;
    const bool is_write = io.kind == IoKind::write;
    if (!stream_.is_open() || (!is_flush && !is_write && io.kind != IoKind::read)) {
      completer_.finish_later(io, stream_.is_open() ? ENOTSUP : ECONNRESET);
      return;
    }
    const Command command = is_flush ? Command::flush : is_write ? Command::write : Command::read;
    const std::size_t cookie = take_cookie();
    stream_.write(as_wire(RequestHeader{
        kRequestMagic, io.fua ? kFlagFua : std::uint16_t{0}, static_cast<std::uint16_t>(command),
        cookie, is_flush ? 0 : io.offset, static_cast<std::uint32_t>(is_flush ? 0 : io.length)}));
    if (is_write) stream_.write_borrowed({io.data, io.length});
    pending_[cookie] = {&io, is_write ? stream_.written_bytes() : 0};
  }

 private:
  struct Pending {
    Io* io = nullptr;
    std::uint64_t lent_until = 0;  // The stream's sent_bytes() that ends the loan of its data.
  };

  std::size_t take_cookie() {
    if (free_cookies_.empty()) {
      pending_.emplace_back();
      return pending_.size() - 1;
    }
    const std::size_t cookie = free_cookies_.back();
    free_cookies_.pop_back();
    return cookie;
  }

  void on_input() override {
    while (!stream_.is_receiving()) {
      if (reading_ != nullptr) std::exchange(reading_, nullptr)->finish(0);
      if (stream_.input().size() < sizeof(SimpleReply) || !take_reply()) return;
    }
  }

  bool take_reply() {
    const auto reply = from_wire<SimpleReply>(stream_.input());
    if (reply.magic != kSimpleReplyMagic || reply.cookie >= pending_.size() ||
        pending_[reply.cookie].io == nullptr) {
      fail(EPROTO);
      return false;
    }
    // The answer can overtake the news that the write has been sent.
    waits_for_send_ = pending_[reply.cookie].lent_until > stream_.sent_bytes();
    if (waits_for_send_) return false;

    stream_.consume(sizeof reply);
    Io& io = *std::exchange(pending_[reply.cookie].io, nullptr);
    free_cookies_.push_back(reply.cookie);
    if (io.kind == IoKind::read && reply.error == 0) {
      reading_ = &io;
      stream_.receive({io.data, io.length});
    } else {
      io.finish(from_wire_error(reply.error));
    }
    return true;
  }

  void on_sent() override {
    if (waits_for_send_) stream_.wake();
  }
  void on_closed(int error) override { fail(error == 0 ? ECONNRESET : error); }

  void fail(int error) {
    stream_.close();
    if (reading_ != nullptr) completer_.finish_later(*std::exchange(reading_, nullptr), error);
    for (const Pending& pending : std::exchange(pending_, {})) {
      if (pending.io != nullptr) completer_.finish_later(*pending.io, error);
    }
  }

  Geometry geometry_;
  Completer completer_;
  std::vector<Pending> pending_;  // By cookie.
  std::vector<std::size_t> free_cookies_;
  Io* reading_ = nullptr;  // Its data is arriving.
  bool waits_for_send_ = false;
  Stream stream_;
};

}  // namespace

std::unique_ptr<Disk> connect_load_client(EventLoop& loop, const Uri& uri) {
  if (uri.scheme != "nbd" && uri.scheme != "nbd+unix") {
    throw Error(EINVAL, "cannot put load on " + uri.to_string(), "only plain NBD is supported",
                "use an nbd:// or nbd+unix:// address");
  }
  ClientHandshake opened(uri);
  return std::make_unique<LoadClient>(SystemLoop::of(loop), opened.socket.release(),
                                      opened.geometry);
}

}  // namespace farblk::nbd
