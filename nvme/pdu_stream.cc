#include "nvme/pdu_stream.h"

#include <fmt/format.h>

#include "core/geometry.h"
#include "core/system.h"

namespace farblk::nvme {

PduStream::PduStream(SystemLoop& loop, Link link, Handler& handler)
    : handler_(handler),
      framing_(link.framing),
      stream_(loop, std::move(link.connection), *this),
      last_words_limit_(loop, [this] { lose(); }) {}

void PduStream::on_input() {
  while (takes_input() && take_data() && takes_input() && take_pdu()) {
  }
  if (takes_input()) handler_.on_input_done();
}

bool PduStream::take_pdu() {
  const auto parsed = parse_pdu(stream_.input(), framing_);
  if (const auto* violation = std::get_if<Violation>(&parsed)) {
    header_ = stream_.input().first(sizeof(PduHeader));
    terminate(*violation);
  }
  const auto* pdu = std::get_if<Pdu>(&parsed);
  if (pdu == nullptr) return false;
  header_ = pdu->header;
  const bool is_taken = handler_.on_pdu(*pdu);
  header_ = {};
  if (!is_taken || !takes_input()) return false;
  stream_.consume(pdu->before_data);
  owes_digest_ = pdu->data_length != 0 && framing_.has_data_digests;
  if (target_.empty()) {
    bytes_to_skip_ = pdu->data_length;
  } else {
    stream_.receive(target_);
  }
  return true;
}

void PduStream::receive(Bytes data) { target_ = data; }

// Returns whether the next bytes are a header.
bool PduStream::take_data() {
  const std::size_t skipped = std::min(bytes_to_skip_, stream_.input().size());
  stream_.consume(skipped);
  bytes_to_skip_ -= skipped;
  if (bytes_to_skip_ != 0 || stream_.is_receiving()) return false;
  bool is_intact = true;
  if (owes_digest_) {
    if (stream_.input().size() < kDigestSize) return false;
    is_intact = crc32c(target_) == from_wire<std::uint32_t>(stream_.input());
    stream_.consume(kDigestSize);
    owes_digest_ = false;
  }
  if (!std::exchange(target_, {}).empty()) handler_.on_data(is_intact);
  return true;
}

void PduStream::send_header(Bytes header, std::size_t data_length) {
  static constexpr std::array<std::byte, 128> kPadding{};
  auto common = from_wire<PduHeader>(header);
  const bool has_digest = framing_.has_header_digests && common.type >= PduType::command;
  const std::size_t header_end = header.size() + (has_digest ? kDigestSize : 0);
  common.header_length = header.size();
  common.flags |= has_digest ? kHasHeaderDigest : 0;
  common.length = header_end;
  if (data_length != 0) {
    common.data_offset = round_up(header_end, framing_.alignment);
    common.flags |= framing_.has_data_digests ? kHasDataDigest : 0;
    common.length =
        common.data_offset + data_length + (framing_.has_data_digests ? kDigestSize : 0);
  }
  std::ranges::copy(as_wire(common), header.begin());
  stream_.write(header);
  if (has_digest) stream_.write(as_wire(crc32c(header)));
  if (data_length != 0) stream_.write(std::span(kPadding).first(common.data_offset - header_end));
}

void PduStream::send_data(Bytes data, MappedBytes mapped) {
  if (data.empty()) return;
  mapped.keeper ? stream_.write_mapped(std::move(mapped), data) : stream_.write_borrowed(data);
  if (framing_.has_data_digests) stream_.write(as_wire(crc32c(data)));
}

void PduStream::terminate(const Violation& violation) {
  if (!takes_input()) return;
  handler_.on_giving_up();
  problem_ = fmt::format("it has sent {}", violation.what);
  const TerminationPdu pdu{
      .header = {PduType::target_termination, 0, sizeof(TerminationPdu), 0,
                 static_cast<std::uint32_t>(sizeof(TerminationPdu) + header_.size())},
      .offence = violation.offence,
      .field = {violation.field}};
  stream_.write(as_wire(pdu));
  stream_.write(header_);
  last_words_limit_.start(std::chrono::seconds(1));
}

void PduStream::on_sent() {
  if (!problem_.empty() && stream_.unsent_bytes() == 0) return lose();
  handler_.on_sent();
}

void PduStream::on_closed(int /*error*/) {
  if (!stream_.tls_problem().empty()) problem_ = "TLS failed: " + stream_.tls_problem();
  lose();
}

void PduStream::lose() {
  if (!stream_.is_open()) return;
  handler_.on_giving_up();
  stream_.close();
  handler_.on_lost(problem_);
}

}  // namespace farblk::nvme
