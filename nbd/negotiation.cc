#include "nbd/negotiation.h"

#include <algorithm>
#include <array>
#include <bit>

#include "block/filters/change_marker.h"
#include "core/net/access_rule.h"
#include "core/text.h"

namespace farblk::nbd {
namespace {

// Reads an option's data. After an overrun it returns empty values and is no longer good.
class OptionFields {
 public:
  explicit OptionFields(ConstBytes data) : rest_(data) {}

  template <class Number>
  typename Number::value_type number() {
    const ConstBytes bytes = take(sizeof(Number));
    return good_ ? from_wire<Number>(bytes).value() : 0;
  }
  std::string_view string() { return text_of(take(number<Be32>())); }
  bool is_good() const { return good_; }
  bool is_complete() const { return good_ && rest_.empty(); }

 private:
  ConstBytes take(std::size_t count) {
    good_ = good_ && count <= rest_.size();
    return good_ ? std::exchange(rest_, rest_.subspan(count)).first(count) : ConstBytes();
  }

  ConstBytes rest_;
  bool good_ = true;
};

BlockSizeInfo block_sizes(const Geometry& geometry) {
  const std::uint32_t preferred =
      std::clamp<std::uint32_t>(geometry.preferred_block_size, 512, kUsualMaxTransfer);
  return {geometry.block_size, std::max(std::bit_floor(preferred), geometry.block_size),
          kUsualMaxTransfer};
}

constexpr std::string_view kMalformedOption = "the option's data is malformed";

}  // namespace

Negotiation::Negotiation(Catalog& catalog, Peer peer, bool requires_tls,
                         std::function<void()> feed_again)
    : catalog_(catalog),
      peer_(std::move(peer)),
      requires_tls_(requires_tls),
      feed_again_(std::move(feed_again)) {
  send(as_wire(Greeting{kGreetingMagic, kOptionMagic, kFixedNewstyle | kNoZeroes}));
}

std::optional<Negotiation::Progress> Negotiation::progress() const {
  if (next_ != Next::negotiate || requires_tls_ || bytes_to_skip_ > 0 || !bitmaps_.empty())
    return std::nullopt;
  return Progress{client_flags_, features_.structured_replies, context_export_};
}

void Negotiation::go_on_from(Progress progress) {
  output_.clear();
  client_flags_ = progress.client_flags;
  features_.structured_replies = progress.structured_replies;
  context_export_ = std::move(progress.context_export);
}

std::size_t Negotiation::feed(ConstBytes input) {
  if (next_ != Next::negotiate || waits_for_catalog()) return 0;
  if (!client_flags_) return take_client_flags(input);
  if (bytes_to_skip_ > 0) return skip_long_option(input);
  if (input.size() < sizeof(OptionHeader)) return 0;

  const auto header = from_wire<OptionHeader>(input);
  option_ = static_cast<Option>(header.option.value());
  if (header.magic != kOptionMagic) {
    give_up("it sent something that is not an NBD option");
    return sizeof header;
  }
  if (header.length > kMaxOptionSize) {
    bytes_to_skip_ = header.length;
    if (option_ == Option::export_name || header.length > kUsualMaxTransfer) {
      give_up("it sent an option that is far too long");
    }
    return sizeof header;
  }
  if (input.size() - sizeof header < header.length) return 0;
  try {
    handle(input.subspan(sizeof header, header.length));
    if (waits_for_catalog()) return 0;  // The option is then handled again from its start.
  } catch (const Error& error) {
    refuse(error.code() == EUSERS ? OptionReply::policy : OptionReply::unknown_export,
           error.what());
  } catch (const std::exception& error) {
    refuse(OptionReply::unknown_export, error.what());
  }
  lookup_.reset();
  return sizeof header + header.length;
}

std::size_t Negotiation::take_client_flags(ConstBytes input) {
  if (input.size() < sizeof(Be32)) return 0;
  client_flags_ = from_wire<Be32>(input);
  if ((*client_flags_ & ~std::uint32_t{kFixedNewstyle | kNoZeroes}) != 0) {
    give_up("it does not speak NBD");
  }
  return sizeof(Be32);
}

std::size_t Negotiation::skip_long_option(ConstBytes input) {
  const std::size_t count = std::min(input.size(), bytes_to_skip_);
  bytes_to_skip_ -= count;
  if (bytes_to_skip_ == 0) {
    if (option_ == Option::set_meta_context) forget_contexts();
    refuse(OptionReply::too_big, "an option may have up to " + format_size(kMaxOptionSize));
  }
  return count;
}

void Negotiation::handle(ConstBytes data) {
  const bool is_bare = option_ == Option::list || option_ == Option::start_tls ||
                       option_ == Option::structured_reply;
  if (requires_tls_ && !secured_ && option_ != Option::start_tls && option_ != Option::abort) {
    refuse(OptionReply::tls_required, "this listener requires TLS; use an nbds:// address");
    return;
  }
  if (is_bare && !data.empty()) {
    refuse(OptionReply::invalid, "this option takes no data");
    return;
  }
  switch (option_) {
    case Option::export_name:
      return open_by_name(data);
    case Option::abort:
      next_ = Next::close;
      return reply(OptionReply::ack);
    case Option::list:
      return list_exports();
    case Option::start_tls:
      return start_tls();
    case Option::info:
    case Option::go:
      return describe_export(data);
    case Option::structured_reply:
      features_.structured_replies = true;
      return reply(OptionReply::ack);
    case Option::list_meta_context:
    case Option::set_meta_context:
      return choose_contexts(data);
  }
  refuse(OptionReply::unsupported, "unknown option");
}

void Negotiation::start_tls() {
  if (secured_) {
    refuse(OptionReply::invalid, "TLS has started already");
  } else if (!requires_tls_) {
    refuse(OptionReply::policy, "this listener has no TLS; use an nbd:// address");
  } else {
    reply(OptionReply::ack);
    next_ = Next::start_tls;
  }
}

// Nothing that was said in plain text needs forgetting, since all of it was refused.
void Negotiation::on_secured(std::string identity) {
  peer_.identity = std::move(identity);
  secured_ = true;
  next_ = Next::negotiate;
}

void Negotiation::list_exports() {
  for (const std::string& name : catalog_.list(peer_)) {
    if (name.size() > kMaxStringSize) continue;
    reply(OptionReply::server, {as_wire(Be32(name.size())), bytes_of(name)});
  }
  reply(OptionReply::ack);
}

// Gives nothing if the catalog has yet to answer, or after refusing the option.
std::optional<Offer> Negotiation::find(std::string_view name) {
  if (name.size() > kMaxStringSize) {
    refuse(OptionReply::too_big, "the export's name is too long");
    return std::nullopt;
  }
  if (name.find('\0') != std::string_view::npos) {
    refuse(OptionReply::invalid, "the export's name contains a zero byte");
    return std::nullopt;
  }
  if (!lookup_) {
    Lookup& lookup = lookup_.emplace();
    catalog_.find(std::string(name), peer_, lifeline_.guard([this, &lookup](auto found) {
      lookup.is_answered = true;
      lookup.offer = std::move(found);
      if (lookup.is_late && feed_again_) feed_again_();
    }));
    lookup.is_late = true;
  }
  if (waits_for_catalog()) return std::nullopt;
  auto offer = std::move(lookup_->offer);
  if (!offer) {
    refuse(OptionReply::unknown_export,
           (name.empty() ? "no default export" : "no export '" + printable(name) + "'") +
               " is offered to this client; 'nbdinfo --list' shows those that are, and any other "
               "needs the rule allow=" +
               rule_for(peer_) + " on the server");
  }
  return offer;
}

void Negotiation::open_by_name(ConstBytes data) {
  auto offer = find(text_of(data));
  if (!offer) return;
  send(as_wire(ExportInfo{offer->geometry.size, transmission_flags(offer->geometry, features_)}));
  if ((client_flags_.value_or(0) & kNoZeroes) == 0) send(std::array<std::byte, 124>{});
  open(std::move(*offer));
}

void Negotiation::describe_export(ConstBytes data) {
  OptionFields fields(data);
  const std::string_view name = fields.string();
  bool wants_name = false;
  for (auto count = fields.number<Be16>(); count > 0 && fields.is_good(); --count) {
    wants_name = fields.number<Be16>() == kInfoName || wants_name;
  }
  if (!fields.is_complete()) {
    refuse(OptionReply::invalid, kMalformedOption);
    return;
  }
  auto offer = find(name);
  if (!offer) return;

  const Geometry& geometry = offer->geometry;
  const ExportInfo info{geometry.size, transmission_flags(geometry, features_)};
  reply(OptionReply::info, {as_wire(Be16(kInfoExport)), as_wire(info)});
  reply(OptionReply::info, {as_wire(Be16(kInfoBlockSize)), as_wire(block_sizes(geometry))});
  if (wants_name) reply(OptionReply::info, {as_wire(Be16(kInfoName)), bytes_of(offer->name)});
  reply(OptionReply::ack);
  if (option_ == Option::go) open(std::move(*offer));
}

void Negotiation::choose_contexts(ConstBytes data) {
  const bool is_listing = option_ == Option::list_meta_context;
  if (!is_listing) forget_contexts();

  OptionFields fields(data);
  const std::string_view name = fields.string();
  auto count = fields.number<Be32>();
  bool matches = is_listing && count == 0;
  std::vector<std::string_view> queries;
  for (; count > 0 && fields.is_good(); --count) {
    const std::string_view query = queries.emplace_back(fields.string());
    matches = matches || query == kAllocationContext || (is_listing && query == "base:");
  }
  if (!fields.is_complete()) {
    refuse(OptionReply::invalid, kMalformedOption);
    return;
  }
  if (!is_listing && !features_.structured_replies) {
    refuse(OptionReply::invalid, "ask for structured replies first");
    return;
  }
  const auto offer = find(name);
  if (!offer) return;
  if (matches) {
    const Be32 id = is_listing ? 0 : kAllocationContextId;
    reply(OptionReply::meta_context, {as_wire(id), bytes_of(kAllocationContext)});
    if (!is_listing) context_export_ = offer->name;
  }
  name_bitmaps(*offer, queries);
  reply(OptionReply::ack);
}

void Negotiation::name_bitmaps(const Offer& offer, std::span<const std::string_view> queries) {
  const bool is_listing = option_ == Option::list_meta_context;
  const auto is_asked = [&](std::string_view text) {
    return std::ranges::count(queries, text) != 0;
  };
  const bool wants_all =
      is_listing && (queries.empty() || is_asked("qemu:") || is_asked(kBitmapContext));
  for (const std::string& baseline : offer.baselines) {
    const std::string context = std::string(kBitmapContext) + baseline;
    if (!wants_all && !is_asked(context)) continue;
    if (!is_listing && bitmaps_.size() == kMostComparisons) return;
    const Be32 id = is_listing ? 0 : kFirstBitmapContextId + bitmaps_.size();
    reply(OptionReply::meta_context, {as_wire(id), bytes_of(context)});
    if (is_listing) continue;
    bitmap_export_ = offer.name;
    bitmaps_.push_back(baseline);
  }
}

void Negotiation::forget_contexts() {
  context_export_.reset();
  bitmaps_.clear();
}

void Negotiation::open(Offer offer) {
  features_.block_status = context_export_ == offer.name;
  features_.bitmaps = bitmap_export_ == offer.name ? bitmaps_.size() : 0;
  if (features_.bitmaps != 0) offer.compare_with(bitmaps_);
  offer_ = std::move(offer);
  next_ = Next::transmit;
}

void Negotiation::send(ConstBytes bytes) {
  for (const std::byte byte : bytes) output_.push_back(byte);
}

void Negotiation::reply(OptionReply type, std::initializer_list<ConstBytes> parts) {
  std::uint32_t length = 0;
  for (const ConstBytes part : parts) length += part.size();
  send(as_wire(OptionReplyHeader{kOptionReplyMagic, static_cast<std::uint32_t>(option_),
                                 static_cast<std::uint32_t>(type), length}));
  for (const ConstBytes part : parts) send(part);
}

void Negotiation::refuse(OptionReply type, std::string_view message) {
  // The oldest option has no way to say no, and neither has a client of the unfixed newstyle.
  if (option_ == Option::export_name || (client_flags_.value_or(0) & kFixedNewstyle) == 0) {
    give_up(std::string(message));
    return;
  }
  constexpr std::size_t kMaxMessage = 1024;
  reply(type, {bytes_of(message.substr(0, kMaxMessage))});
}

void Negotiation::give_up(std::string complaint) {
  complaint_ = std::move(complaint);
  next_ = Next::close;
}

}  // namespace farblk::nbd
