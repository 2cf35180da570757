#pragma once

#include "core/net/dialer.h"
#include "transport/tcp/tcp_link.h"

namespace farblk {

class TcpClientLink final : public TcpLink<ClientLink> {
 public:
  TcpClientLink(SystemLoop& loop, const Uri& uri, DialParameters parameters,
                ClientLinkEvents& events);
  ~TcpClientLink() override { TcpLink::close(); }  // Before the memory that it has lent goes.

  void submit(const LinkRequest& request) override;
  void close() override;

 private:
  struct Sent {
    bool in_flight = false;
    Bytes read_target;
    std::uint64_t mark = 0;
  };

  void dial(const Uri& uri);
  void on_dialed(Fd socket, const Error* error);
  void take_greeting();
  void on_input() override;
  void on_frame(const Frame& frame) override;
  void on_data() override;
  std::uint64_t loan_mark(std::uint32_t slot) const override;

  DialParameters parameters_;
  ClientLinkEvents& client_events_;
  std::shared_ptr<TlsSession> tls_;  // Until the stream takes it.
  std::optional<Offloader> key_reader_;
  std::optional<Dialer> dialer_;
  std::vector<Sent> slots_;  // Empty until the welcome.
  // Responses come one by one, so all reads that may land anywhere share this warm buffer.
  std::optional<Region> landing_;
  LinkResponse arriving_;
};

}  // namespace farblk
