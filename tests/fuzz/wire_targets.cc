// What peers send us.
#include "daemon/targets/rnbd/rnbd_translation.h"
#include "nbd/negotiation.h"
#include "nbd/server.h"
#include "protocol/control.h"
#include "protocol/rtrs.h"
#include "protocol/verbs_exchange.h"
#include "tests/fuzz/targets.h"
#include "tests/support/memory_disk.h"
#include "transport/tcp/tcp_server_link.h"

namespace farblk::fuzz {
namespace {

constexpr Limits kFuzzLimits{.queue_depth = 3, .max_io_size = 4096};
constexpr Geometry kFuzzDisk{.size = 64 << 10};

std::string joined(std::initializer_list<ConstBytes> parts) {
  std::string text;
  for (const ConstBytes part : parts) text += text_of(part);
  return text;
}

// A peer that sends the input and hangs up.
class Talker {
 public:
  explicit Talker(ConstBytes input) {
    std::array<int, 2> ends{};
    FARBLK_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    far_end.reset(ends[0]);
    socket_.reset(ends[1]);
    send(socket_.get(), input.data(), input.size(), MSG_NOSIGNAL);
  }

  // A server that never ends the connection has hung.
  void listen_until(const bool& ended) {
    // Not at once, since an NBD server drops the writes of a client that has gone.
    int turns_left = 4;
    FARBLK_CHECK(fuzz_loop().run_until(
        [&] {
          if (turns_left > 0) fuzz_loop().post([] {});
          if (turns_left-- == 0) shutdown(socket_.get(), SHUT_WR);
          static std::array<char, 1 << 16> sink;
          while (recv(socket_.get(), sink.data(), sink.size(), 0) > 0) {
          }
          return ended;
        },
        std::chrono::seconds(60)));
  }

  Fd far_end;

 private:
  Fd socket_;
};

bool run_nbd_handover(ConstBytes input) try {
  const std::string again = nbd::encode_descriptions(nbd::decode_descriptions(text_of(input)));
  FARBLK_CHECK(nbd::encode_descriptions(nbd::decode_descriptions(again)) == again);
  return true;
} catch (const Error&) {
  return false;
}

std::vector<std::string> nbd_handover_corpus() {
  nbd::Descriptions both(2);
  both[0].second.stage = nbd::Negotiation::Progress{3, true, "d"};
  both[1].second.stage = nbd::Agreement{.export_name = "d", .keepsake = {.owner = Uuid()}};
  both[1].second.connection.unread.resize(sizeof(nbd::RequestHeader));
  both[1].second.connection.unsent.resize(sizeof(nbd::SimpleReply));
  return {nbd::encode_descriptions(both)};
}

struct OneExport final : Catalog {
  std::vector<std::string> list(const Peer& /*peer*/) override { return {"d"}; }
  void find(const std::string& name, const Peer& /*peer*/, Found found) override {
    found(name == "d" ? std::optional(Offer{.name = name,
                                            .geometry = kFuzzDisk,
                                            .baselines = {"old"},
                                            .compare_with =
                                                [](std::span<const std::string> chosen) {
                                                  FARBLK_CHECK(chosen.size() <= 1);
                                                }})
                      : std::nullopt);
  }
};

bool run_nbd_negotiation(ConstBytes input) {
  using Next = nbd::Negotiation::Next;
  OneExport catalog;
  const bool requires_tls = input.size() % 2 == 0;
  nbd::Negotiation negotiation(catalog, {}, requires_tls);
  bool secured = false;
  while (negotiation.next() == Next::negotiate) {
    const std::size_t used = negotiation.feed(input);
    FARBLK_CHECK(used <= input.size());
    if (used == 0) break;
    input = input.subspan(used);
    negotiation.take_output();
    if (negotiation.next() != Next::start_tls) continue;
    negotiation.on_secured("psk:fuzz");
    secured = true;
  }
  FARBLK_CHECK(negotiation.next() != Next::transmit || secured == requires_tls);
  return negotiation.next() == Next::transmit;
}

bool run_nbd_transmission(ConstBytes input) {
  static std::array<std::byte, kFuzzDisk.size> contents;
  static OneExport catalog;
  static Gate gate;
  nbd::Server server(fuzz_loop(), catalog);
  bool served = false;
  const auto open = [&](EventLoop& loop) {
    auto disk = std::make_shared<test::MemoryDisk>(loop, contents);
    disk->observe = [&](const Io& io) { FARBLK_CHECK(served = validate(io, kFuzzDisk) == 0); };
    return std::make_shared<GatedDisk>(loop, disk, gate);
  };
  Talker talker(input);
  bool ended = false;
  server.serve(std::move(talker.far_end),
               {.name = "d", .geometry = kFuzzDisk, .gate = &gate, .open = open},
               [&] { ended = true; });
  talker.listen_until(ended);
  return served;
}

struct EchoService final : ServerLinkEvents {
  void on_request(const LinkRequest& request) override {
    FARBLK_CHECK(request.slot < kFuzzLimits.queue_depth &&
                 request.data.size() <= kFuzzLimits.max_io_size);
    served = true;
    if (request.slot != 0) link->respond({.slot = request.slot});  // Slot 0 stays busy.
  }
  void on_control(ConstBytes message) override { decode_control(message); }
  void on_heartbeat_answered() override {}
  void on_failed(const Error& /*error*/) override { ended = true; }

  std::unique_ptr<ServerLink> link;
  bool served = false, ended = false;
};

bool run_tcp_frames(ConstBytes input) {
  Frame frame;
  bool is_greeting = false;
  if (parse_stream_magic(input) == ParseResult::complete &&
      parse_frame(input.subspan(kStreamMagic.size()), frame) == ParseResult::complete) {
    const auto welcome = decode<Welcome>(frame.body);
    is_greeting = decode<Hello>(frame.body) || (welcome && is_valid(welcome->limits)) ||
                  decode_refusal(frame.body);
  }
  Talker talker(input);
  EchoService service;
  service.link =
      std::make_unique<TcpServerLink>(fuzz_loop(), Connection{.socket = std::move(talker.far_end)},
                                      LinkInfo(), Welcome{.limits = kFuzzLimits}, service);
  talker.listen_until(service.ended);
  return service.served || is_greeting;
}

// A request is an immediate value, and then what lies in every slot from offset 0.
bool run_rtrs_request(ConstBytes input) {
  const auto geometry = rtrs::Geometry::of(kFuzzLimits);
  std::uint32_t immediate = 0;
  Decoder decoder(input);
  if (!decoder(immediate).ok()) return false;
  std::vector<std::byte> slots(geometry.total_size());
  const ConstBytes contents =
      decoder.rest().first(std::min<std::size_t>(decoder.rest().size(), geometry.slot_size));
  for (std::size_t at = 0; at < slots.size(); at += geometry.slot_size)
    std::ranges::copy(contents, &slots[at]);
  bool accepted = false;
  for (const bool with_checksum : {false, true}) {
    rtrs::HeaderCopy copy;
    const auto request = rtrs::parse_request(immediate, slots, geometry, with_checksum, copy);
    if (!request) continue;
    FARBLK_CHECK(request->slot < kFuzzLimits.queue_depth &&
                 request->data_size <= kFuzzLimits.max_io_size);
    FARBLK_CHECK(request->header.empty() || contains(copy, request->header));
    accepted = true;
  }
  return accepted;
}

bool run_rtrs(ConstBytes input) {
  bool accepted = run_rtrs_request(input);
  accepted |= rtrs::parse_connect_request(input).has_value();
  accepted |= rtrs::parse_rejection(input).has_value();
  accepted |= rtrs::parse_note(input, rtrs::MessageType::new_key, 0).has_value();
  accepted |= rtrs::parse_acceptance(input).has_value();
  for (const std::uint8_t version : {std::uint8_t{0}, kProtocolVersion}) {
    accepted |= rtrs::parse_info_request(input, {.version = version}).has_value();
    const auto info = rtrs::parse_info_response(
        input, {.geometry = rtrs::Geometry::of(kFuzzLimits), .version = version});
    FARBLK_CHECK(!info || info->slots.size() == kFuzzLimits.queue_depth);
    accepted |= info.has_value();
  }
  return accepted;
}

bool run_rnbd(ConstBytes input) {
  bool accepted = false;
  const auto message = rnbd::parse_io(input);
  // The bits of the device number choose how the request arrived.
  if (message) {
    static std::array<std::byte, kFuzzLimits.max_io_size> slot;
    const Bytes data = std::span(slot).first((message->device >> 2) % (slot.size() + 1));
    Io io;
    accepted = translate_io(*message, (message->device & 1) != 0, data, (message->device & 2) != 0,
                            io) == 0 &&
               validate(io, kFuzzDisk) == 0;
    FARBLK_CHECK(!accepted || !moves_data(io.kind) ||
                 (io.length == data.size() && message->sector < kFuzzDisk.size / 512));
  }
  const auto open = wire_load<rnbd::Open>(input);
  accepted |= open && rnbd::name_of(*open);
  accepted |= decode<OpenRequest>(input) || decode<OpenReply>(input) || decode_listing_page(input);
  accepted |= decode<JoinRequest>(input).has_value();
  std::array<Extent, 4> room;
  std::uint64_t covered = 0;
  for (const Extent& extent : decode_extents(input, kFuzzDisk.size, room)) covered += extent.length;
  FARBLK_CHECK(covered <= kFuzzDisk.size);
  return accepted || covered > 0;
}

bool run_verbs_exchange(ConstBytes input) {
  using namespace verbs_exchange;
  if (input.size() >= kFrameHeaderSize) {
    FARBLK_CHECK(frame_size(input.first(kFrameHeaderSize)).value_or(0) < 1 << 20);
  }
  return parse_offer(input) || parse_reply(input);
}

std::string nbd_option(nbd::Option option, std::string_view data = {}) {
  const nbd::OptionHeader header{nbd::kOptionMagic, static_cast<std::uint32_t>(option),
                                 static_cast<std::uint32_t>(data.size())};
  return joined({as_wire(header), bytes_of(data)});
}

std::vector<std::string> nbd_negotiation_corpus() {
  using namespace std::string_literals;
  using enum nbd::Option;
  const std::string flags = "\0\0\0\3"s;
  const std::string name = "\0\0\0\1d"s;
  std::vector<std::string> corpus{
      flags + nbd_option(start_tls) + nbd_option(list) + nbd_option(structured_reply) +
          nbd_option(list_meta_context, name + "\0\0\0\1\0\0\0\5qemu:"s) +
          nbd_option(set_meta_context,
                     name + "\0\0\0\2\0\0\0\17base:allocation\0\0\0\25qemu:dirty-bitmap:old"s) +
          nbd_option(go, name + "\0\1\0\3"s),
      flags + nbd_option(start_tls) + nbd_option(info, name + "\0\0"s) +
          nbd_option(export_name, "d")};
  for (std::size_t i = 0, count = corpus.size(); i < count; ++i) corpus.push_back(corpus[i] + "+");
  return corpus;
}

std::vector<std::string> nbd_transmission_corpus() {
  std::vector<std::string> corpus;
  for (const std::uint16_t command : {0, 1, 3, 4, 5, 6}) {
    const std::uint32_t length = command == 3 ? 0 : 4;
    corpus.push_back(
        joined({as_wire(nbd::RequestHeader{nbd::kRequestMagic, 0, command, 1, 0, length}),
                bytes_of(command == 1 ? "data" : "")}));
  }
  // A write, and then a goodbye.
  corpus.push_back(corpus[1] + joined({as_wire(nbd::RequestHeader{nbd::kRequestMagic, 0, 2})}));
  return corpus;
}

}  // namespace

std::vector<Target> wire_targets() {
  const Hello hello{.session_name = "s", .service = "rnbd", .hostname = "h"};
  const Welcome welcome{.limits = kFuzzLimits, .hostname = "h"};
  const Refusal refusal{RefusalCode::name_in_use, "m", "d"};
  const auto geometry = rtrs::Geometry::of(kFuzzLimits);
  const BufferDescriptor slots{4096, static_cast<std::uint32_t>(geometry.total_size()), 1};
  const auto frame = [](FrameHeader header, ConstBytes body) {
    header.body_size = static_cast<std::uint16_t>(body.size());
    return joined({wire_bytes(header), body});
  };
  std::array<std::byte, rtrs::kMaxTrailerSize> trailer{};
  const std::size_t trailer_size =
      rtrs::write_trailer(trailer, {.slot = 1, .is_read = true, .header = bytes_of("head")}, false);
  const verbs_exchange::QueueAddress queues{.mtu = 3, .queue_pairs = {16, 17}};
  const std::string magic(kStreamMagic);

  return {
      {"nbd_negotiation", run_nbd_negotiation, nbd_negotiation_corpus()},
      {"nbd_transmission", run_nbd_transmission, nbd_transmission_corpus()},
      {"nbd_handover", run_nbd_handover, nbd_handover_corpus()},
      {"tcp_frames",
       run_tcp_frames,
       {magic + frame({FrameType::hello}, encode(hello)),
        magic + frame({FrameType::welcome}, encode(welcome)),
        frame({.type = FrameType::write, .slot = 1, .length = 4}, bytes_of("head")) + "data" +
            frame({FrameType::heartbeat}, {}) +
            frame({.type = FrameType::read, .length = 4096}, {}) +
            frame({FrameType::control}, encode_fence(ControlType::fence, {}))}},
      {"rtrs",
       run_rtrs,
       {joined({wire_bytes(rtrs::connect_request(hello, 0, 2))}),
        joined({wire_bytes(rtrs::acceptance(kFuzzLimits, 1))}),
        joined({rtrs::rejection(refusal, 1)}), joined({rtrs::info_request(hello, 1)}),
        joined({rtrs::info_response(slots, &welcome)}),
        joined({Encoder()(rtrs::request_immediate(geometry, 1, 4)).take(),
                std::span(trailer).first(trailer_size)})}},
      {"rnbd",
       run_rnbd,
       {joined({wire_bytes(rnbd::IoMessage{.device = 512 << 2, .sector = 1, .length = 512})}),
        joined({wire_bytes(rnbd::Open())}), joined({encode(OpenRequest{.name = "d"})}),
        joined({encode(OpenReply{.disk_id = "d"})}), joined({encode(JoinRequest())}),
        joined({encode_listing_page(std::array{ExportListing{"d"}})}),
        joined({encode_extents(std::array{Extent{512}})})}},
      {"verbs_exchange",
       run_verbs_exchange,
       {joined({verbs_exchange::frame_of(verbs_exchange::Offer{queues, hello})}),
        joined({verbs_exchange::frame_of(verbs_exchange::Answer{queues, slots, welcome})}),
        joined({verbs_exchange::frame_of(refusal)})}},
  };
}

}  // namespace farblk::fuzz
