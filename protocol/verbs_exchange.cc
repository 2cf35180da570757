#include "protocol/verbs_exchange.h"

#include "protocol/rtrs.h"

namespace farblk::verbs_exchange {
namespace {

constexpr std::uint32_t kExchangeMagic = 0x42525646;  // "FVRB"
enum class Kind : std::uint16_t { offer = 1, answer = 2, refusal = 3 };

void address_fields(auto& address, auto& codec) {
  codec(address.lid)(address.gid)(address.mtu)(address.first_packet);
  codec(address.queue_pairs[0])(address.queue_pairs[1]);
}

void offer_fields(auto& offer, auto& codec) {
  address_fields(offer.address, codec);
  Hello::fields(offer.hello, codec);
  codec(offer.address.needs_global_route)(offer.traffic.tos)(offer.traffic.service_level);
  codec(offer.traffic.ack_timeout)(offer.traffic.partition_key);
}

void answer_fields(auto& answer, auto& codec) {
  address_fields(answer.address, codec);
  codec(answer.slots.address)(answer.slots.length)(answer.slots.key);
  Welcome::fields(answer.welcome, codec);
  codec(answer.address.needs_global_route);
}

bool is_plausible(const QueueAddress& address) {
  constexpr std::uint32_t kNumbers = 1U << 24;
  constexpr std::uint32_t kFirstOrdinaryPair = 2;
  const auto is_pair = [](std::uint32_t n) { return n >= kFirstOrdinaryPair && n < kNumbers; };
  return address.mtu >= 1 && address.mtu <= 5 && address.first_packet < kNumbers &&
         is_pair(address.queue_pairs[0]) && is_pair(address.queue_pairs[1]);
}

bool is_plausible(const Traffic& traffic) {
  return traffic.service_level <= kLastServiceLevel && traffic.ack_timeout >= 1 &&
         traffic.ack_timeout <= kLongestAckTimeout;
}

std::vector<std::byte> framed(Kind kind, ConstBytes body) {
  return Encoder()(kExchangeMagic)(kind)(static_cast<std::uint16_t>(body.size())).raw(body).take();
}

std::optional<ConstBytes> frame_body(Kind kind, ConstBytes frame) {
  if (frame_size(frame) != frame.size()) return std::nullopt;
  Kind found{};
  Decoder(frame.subspan(sizeof kExchangeMagic))(found);
  return found == kind ? std::optional(frame.subspan(kFrameHeaderSize)) : std::nullopt;
}

}  // namespace

std::optional<std::size_t> frame_size(ConstBytes header) {
  std::uint32_t magic = 0;
  Kind kind{};
  std::uint16_t size = 0;
  const bool is_whole = Decoder(header)(magic)(kind)(size).ok();
  if (!is_whole || magic != kExchangeMagic || size > kMaxControlSize) return std::nullopt;
  return kFrameHeaderSize + size;
}

std::vector<std::byte> frame_of(const Offer& offer) {
  Encoder encoder;
  offer_fields(offer, encoder);
  return framed(Kind::offer, encoder.take());
}

std::vector<std::byte> frame_of(const Answer& answer) {
  Encoder encoder;
  answer_fields(answer, encoder);
  return framed(Kind::answer, encoder.take());
}

std::vector<std::byte> frame_of(const Refusal& refusal) {
  return framed(Kind::refusal, encode_refusal(refusal));
}

std::optional<Offer> parse_offer(ConstBytes frame) {
  Offer offer;
  Decoder decoder(frame_body(Kind::offer, frame).value_or(ConstBytes()));
  offer_fields(offer, decoder);
  if (!decoder.ok() || !is_plausible(offer.address) || !is_plausible(offer.traffic) ||
      offer.hello.version == 0) {
    return std::nullopt;
  }
  return offer;
}

std::optional<std::variant<Answer, Refusal>> parse_reply(ConstBytes frame) {
  if (const auto body = frame_body(Kind::refusal, frame)) return decode_refusal(*body);
  Answer answer;
  Decoder decoder(frame_body(Kind::answer, frame).value_or(ConstBytes()));
  answer_fields(answer, decoder);
  const Limits& limits = answer.welcome.limits;
  if (!decoder.ok() || !is_plausible(answer.address) || answer.welcome.version == 0 ||
      !is_valid(limits) || answer.slots.length != rtrs::Geometry::of(limits).total_size()) {
    return std::nullopt;
  }
  return answer;
}

}  // namespace farblk::verbs_exchange
