// The bytes are those that Linux sends and expects, and nothing out of bounds gets past a parser.
#include "protocol/rtrs.h"

#include <gtest/gtest.h>

#include <random>

#include "core/text.h"
#include "protocol/verbs_exchange.h"

namespace farblk::rtrs {
namespace {

const Geometry kKernelGeometry{{512, 126976}, 131072};
const Geometry kSmallGeometry = Geometry::of({3, 8192});

Hello sample_hello() {
  Hello hello{.incarnation = {.count = 7}, .may_create_session = true, .session_name = "name"};
  hello.session.fill(std::byte{0xAA});
  hello.incarnation.path.fill(std::byte{0xBB});
  hello.hostname = "host";
  return hello;
}

std::string repeated(std::string_view text, int count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST(Rtrs, AConnectRequestHasTheKernelsLayout) {
  EXPECT_EQ(to_hex(wire_bytes(connect_request(sample_hello(), 1, 2))),
            "0000bd1b0002010002000700" + repeated("bb", 16) + repeated("aa", 16) + "01" +
                "46424c4b01" + repeated("00", 6));
}

TEST(Rtrs, AConnectRequestWithoutTheMagicIsAKernels) {
  ConnectRequest request = connect_request(sample_hello(), 0, 2);
  EXPECT_EQ(hello_of(request).version, kProtocolVersion);
  request.extension.magic = 1;
  EXPECT_EQ(hello_of(request).version, 0);
}

TEST(Rtrs, BadConnectRequestsAreRefused) {
  const ConnectRequest good = connect_request(sample_hello(), 0, 2);
  const auto parses = [&](auto change) {
    ConnectRequest request = good;
    change(request);
    return parse_connect_request(wire_bytes(request)).has_value();
  };
  EXPECT_TRUE(parses([](auto& request) { request.version = 0x0207; }));
  EXPECT_FALSE(parses([](auto& request) { request.version = 0x0300; }));
  EXPECT_FALSE(parses([](auto& request) { request.magic = 0; }));
  EXPECT_FALSE(parses([](auto& request) { request.connection = 2; }));
  EXPECT_FALSE(parse_connect_request(wire_bytes(good).first(55)));
}

TEST(Rtrs, AKernelClientSeesOnlyZeroesInTheReservedBytes) {
  EXPECT_EQ(to_hex(wire_bytes(acceptance({128, 131072}, 0))),
            "bd1b000200008000000002000010000000000000" + repeated("00", 36));
}

TEST(Rtrs, AnAcceptanceMustFitTheImmediateValue) {
  const auto parsed = [](std::uint16_t depth, std::uint32_t io_size, std::uint32_t header_size) {
    return parse_acceptance(wire_bytes(ConnectResponse{
        .queue_depth = depth, .max_io_size = io_size, .max_header_size = header_size, .flags = 2}));
  };
  const auto kernel = parsed(512, 126976, 4096);
  ASSERT_TRUE(kernel);
  EXPECT_EQ(kernel->geometry.slot_size, 131072U);
  EXPECT_TRUE(kernel->new_keys);
  EXPECT_EQ(kernel->version, 0);
  EXPECT_FALSE(parsed(0, 126976, 4096));
  EXPECT_FALSE(parsed(4096, 126976, 4096));
  EXPECT_FALSE(parsed(512, 126976, 16));
  EXPECT_FALSE(parsed(512, 126976, UINT32_MAX));
}

TEST(Rtrs, ARejectionCarriesMinusErrnoAndForFarblkItsText) {
  const Refusal refusal{RefusalCode::unknown_session, std::string(200, 'x'), "details"};
  const auto for_kernel = rejection(refusal, 0);
  EXPECT_EQ(to_hex(for_kernel), "bd1b0002faff" + repeated("00", 50));
  EXPECT_EQ(parse_rejection(for_kernel).value().code, RefusalCode::unknown_session);
  const auto for_farblk = rejection(refusal, 1);
  EXPECT_EQ(for_farblk.size(), 148U);
  EXPECT_EQ(parse_rejection(for_farblk).value().message, std::string(87, 'x'));
  EXPECT_FALSE(parse_rejection(std::vector<std::byte>(148)));  // From a port with no listener.
}

TEST(Rtrs, AnInfoRequestMustAgreeWithItsConnectRequest) {
  const Hello hello = sample_hello();
  Hello known = hello_of(connect_request(hello, 0, 2));
  EXPECT_EQ(parse_info_request(info_request(hello, 1), known).value().hostname, "host");
  EXPECT_FALSE(parse_info_request(info_request(hello, 0), known));
  ++known.incarnation.count;
  EXPECT_FALSE(parse_info_request(info_request(hello, 1), known));
}

TEST(Rtrs, AKernelsInfoRequestNamesASessionOfTheBlockService) {
  auto bytes = info_request(sample_hello(), 0);
  ASSERT_EQ(bytes.size(), 272U);
  const Hello hello = parse_info_request(bytes, {.version = 0}).value();
  EXPECT_EQ(hello.session_name, "name");
  EXPECT_EQ(hello.service, kBlockService);
  std::fill(bytes.begin() + 2, bytes.end(), std::byte{'a'});
  EXPECT_FALSE(parse_info_request(bytes, {.version = 0}));
}

TEST(Rtrs, RegionsMustHoldExactlyTheSlots) {
  const std::uint32_t size = kSmallGeometry.slot_size;
  const auto cut = [](const std::vector<BufferDescriptor>& regions) {
    return cut_into_slots(regions, kSmallGeometry);
  };
  const auto slots = cut({{1000, 2 * size, 5}, {9, size, 6}}).value();
  EXPECT_EQ(slots[1].address, 1000 + size);
  EXPECT_EQ(slots[2].key, 6U);
  EXPECT_FALSE(cut({{0, 2 * size, 0}}));
  EXPECT_FALSE(cut({{0, 4 * size, 0}}));
  EXPECT_FALSE(cut({{0, 3 * size + 1, 0}}));
  EXPECT_FALSE(cut({{0, 0, 0}, {0, 3 * size, 0}}));
}

TEST(Rtrs, AWelcomeMustRepeatTheLimits) {
  const Acceptance accepted{.geometry = kSmallGeometry, .version = 1};
  const BufferDescriptor slots{0, 3 * kSmallGeometry.slot_size, 1};
  Welcome welcome{.limits = kSmallGeometry.limits};
  EXPECT_TRUE(parse_info_response(info_response(slots, &welcome), accepted));
  welcome.limits.queue_depth = 4;
  EXPECT_FALSE(parse_info_response(info_response(slots, &welcome), accepted));
}

TEST(Rtrs, ImmediateValuesAreTheKernels) {
  EXPECT_EQ(request_immediate(kKernelGeometry, 5, 4096 + 32), 0x00281020U);
  EXPECT_EQ(response_immediate(5, 0, true), 0x20000005U);
  EXPECT_EQ(response_immediate(5, EIO, false), 0x10280005U);
  EXPECT_EQ(response_status(response_immediate(65535, kMaxStatus, true)), kMaxStatus);
  EXPECT_EQ(Geometry::of({100, 4096}).offset_bits(), 21U);
  EXPECT_EQ(Geometry::of({1, 4096}).offset_bits(), 28U);
}

class RtrsSlots : public testing::Test {
 protected:
  std::optional<Request> deliver(const Request& request, bool with_checksum = false) {
    write_trailer(Bytes(slots_).subspan(kSmallGeometry.slot_size + request.data_size), request,
                  with_checksum);
    return parse(request_immediate(kSmallGeometry, 1, request.data_size + request.header.size()),
                 with_checksum);
  }
  std::optional<Request> parse(std::uint32_t value, bool with_checksum = false) {
    return parse_request(value, slots_, kSmallGeometry, with_checksum, copy_);
  }

  std::vector<std::byte> slots_ = std::vector<std::byte>(kSmallGeometry.total_size());
  HeaderCopy copy_{};
};

TEST_F(RtrsSlots, AReadArrivesWithItsTargetAndChecksum) {
  const BufferDescriptor target{0x1122334455, 4096, 9};
  const Request request = deliver({.is_read = true,
                                   .data_size = 4096,
                                   .header = bytes_of("head"),
                                   .target = target,
                                   .invalidate_target = true,
                                   .checksum = 77},
                                  true)
                              .value();
  EXPECT_EQ(to_hex(Bytes(slots_).subspan(kSmallGeometry.slot_size + 4100, 28)),
            "0300040001000100554433221100000009000000001000004d000000");
  EXPECT_TRUE(request.slot == 1 && request.is_read && request.invalidate_target);
  EXPECT_EQ(request.target, target);
  EXPECT_EQ(request.checksum, 77U);
}

TEST_F(RtrsSlots, AHeaderRewrittenInItsSlotDoesNotChangeTheRequest) {
  const Request request = deliver({.data_size = 512, .header = bytes_of("head")}).value();
  std::ranges::fill(slots_, std::byte{0xFF});
  EXPECT_EQ(text_of(request.header), "head");
}

TEST_F(RtrsSlots, SizesThatDisagreeAreRefused) {
  EXPECT_TRUE(deliver({.data_size = 8192}));
  EXPECT_FALSE(deliver({.data_size = 8193}));
  EXPECT_FALSE(deliver({.is_read = true, .data_size = 512, .target = {0, 8192, 0}}));
  const std::vector<std::byte> header(kMaxHeaderSize + 1);
  EXPECT_FALSE(deliver({.header = header}));
  EXPECT_FALSE(parse(request_immediate(kSmallGeometry, 3, 0)));
  EXPECT_FALSE(parse(request_immediate(kSmallGeometry, 2, kSmallGeometry.slot_size - 1)));
}

TEST_F(RtrsSlots, WhatIsAcceptedFromGarbageIsWithinBounds) {
  constexpr unsigned kSeed = 20;
  SCOPED_TRACE(testing::Message() << "seed " << kSeed);
  std::mt19937 random(kSeed);
  for (std::byte& byte : slots_) byte = std::byte(random() % 2 == 0 ? 0 : random() % 4);
  int accepted = 0;
  for (int i = 0; i < 100'000; ++i) {
    const auto request = parse(request_immediate(kSmallGeometry, random() % 4, random() % 13'000));
    if (!request) continue;
    ++accepted;
    ASSERT_LT(request->slot, 3U);
    ASSERT_LE(request->data_size, 8192U);
    ASSERT_EQ(request->target.length, request->is_read ? request->data_size : 0);
  }
  EXPECT_GT(accepted, 0);
}

TEST(VerbsExchange, AnOfferArrivesWholeOrNotAtAll) {
  using namespace verbs_exchange;
  Offer offer{{.lid = 3, .mtu = 5, .first_packet = 99, .queue_pairs = {17, 18}}, sample_hello()};
  const auto frame = frame_of(offer);
  EXPECT_EQ(parse_offer(frame).value().address, offer.address);
  EXPECT_FALSE(parse_reply(frame));
  for (std::size_t size = 0; size < frame.size(); ++size) {
    EXPECT_FALSE(parse_offer(ConstBytes(frame).first(size)));
  }
  offer.address.queue_pairs[1] = 1;  // The fabric's management uses that one.
  EXPECT_FALSE(parse_offer(frame_of(offer)));
  EXPECT_FALSE(frame_size(bytes_of("NBDMAGIC")));
}

TEST(VerbsExchange, AnOfferCarriesItsTraffic) {
  using namespace verbs_exchange;
  const Offer offer{{.mtu = 5, .queue_pairs = {17, 18}, .needs_global_route = true},
                    sample_hello(),
                    {.tos = 106, .service_level = 3, .ack_timeout = 14, .partition_key = 0x8001}};
  const auto frame = frame_of(offer);
  EXPECT_EQ(parse_offer(frame).value().traffic, offer.traffic);
  EXPECT_TRUE(parse_offer(frame).value().address.needs_global_route);
}

TEST(VerbsExchange, AReplyIsARefusalOrHasRoomForEverySlot) {
  using namespace verbs_exchange;
  const auto refused = parse_reply(frame_of(Refusal{RefusalCode::name_in_use, "why"})).value();
  EXPECT_EQ(std::get<Refusal>(refused).message, "why");
  Answer answer{{.mtu = 1, .queue_pairs = {17, 18}},
                {0, 3 * kSmallGeometry.slot_size, 1},
                {.limits = kSmallGeometry.limits}};
  EXPECT_TRUE(parse_reply(frame_of(answer)));
  --answer.slots.length;
  EXPECT_FALSE(parse_reply(frame_of(answer)));
}

}  // namespace
}  // namespace farblk::rtrs
