// The server's side of fixed newstyle negotiation: bytes in, bytes out, no I/O.
#pragma once

#include <utility>

#include "block/offer.h"
#include "nbd/wire.h"

namespace farblk::nbd {

class Negotiation {
 public:
  static constexpr std::size_t kMaxOptionSize = 64 << 10;

  // What the caller must do once it has sent the output.
  enum class Next : std::uint8_t { negotiate, start_tls, transmit, close };

  // What has been settled between two options, in plain text.
  struct Progress {
    std::optional<std::uint32_t> client_flags;
    bool structured_replies = false;
    std::optional<std::string> context_export;
  };

  // The greeting is the first output. `feed_again` is called when the catalog has answered late.
  Negotiation(Catalog& catalog, Peer peer, bool requires_tls,
              std::function<void()> feed_again = {});

  // Handles at most one message, and returns how many bytes it used: 0 if it needs more, or waits
  // for the catalog.
  std::size_t feed(ConstBytes input);
  std::vector<std::byte> take_output() { return std::exchange(output_, {}); }
  bool waits_for_catalog() const { return lookup_ && !lookup_->is_answered; }
  Next next() const { return next_; }
  std::optional<Progress> progress() const;  // Nothing if another process could not go on.
  void go_on_from(Progress progress);        // In place of the greeting.
  // Goes on after Next::start_tls.
  void on_secured(std::string identity);

  const Peer& peer() const { return peer_; }
  const std::string& complaint() const { return complaint_; }  // Why to close, unless by request.
  // For Next::transmit.
  const Offer& offer() const { return offer_; }
  const Features& features() const { return features_; }

 private:
  struct Lookup {
    bool is_answered, is_late;
    std::optional<Offer> offer;
  };

  std::size_t take_client_flags(ConstBytes input);
  std::size_t skip_long_option(ConstBytes input);
  void handle(ConstBytes data);
  void open_by_name(ConstBytes data);
  void list_exports();
  void describe_export(ConstBytes data);
  void choose_contexts(ConstBytes data);
  void name_bitmaps(const Offer& offer, std::span<const std::string_view> queries);
  void forget_contexts();
  void start_tls();
  std::optional<Offer> find(std::string_view name);
  void open(Offer offer);

  void send(ConstBytes bytes);
  void reply(OptionReply type, std::initializer_list<ConstBytes> parts = {});
  void refuse(OptionReply type, std::string_view message);
  void give_up(std::string complaint);

  Catalog& catalog_;
  Peer peer_;
  bool requires_tls_;
  std::function<void()> feed_again_;
  std::optional<Lookup> lookup_;  // For the option being answered.
  Lifeline lifeline_;
  bool secured_ = false;
  std::optional<std::uint32_t> client_flags_;
  Option option_{};                            // The one being answered.
  std::size_t bytes_to_skip_ = 0;              // Of an option that is too long.
  std::optional<std::string> context_export_;  // For which base:allocation was chosen.
  std::string bitmap_export_;
  std::vector<std::string> bitmaps_;  // The baselines that were chosen for that.

  Next next_ = Next::negotiate;
  std::vector<std::byte> output_;
  std::string complaint_;
  Offer offer_;
  Features features_;
};

}  // namespace farblk::nbd
