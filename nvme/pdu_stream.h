// PDUs over one connection, for either end: their lengths, padding and digests.
#pragma once

#include "core/net/stream.h"
#include "nvme/pdu.h"

namespace farblk::nvme {

// A connection that belongs to no loop.
struct Link {
  Connection connection;
  Framing framing;
};

class PduStream final : private Stream::Handler {
 public:
  // It may close the stream from any of these, but not destroy it.
  class Handler {
   public:
    // Returns false to get the same again after wake(). Its data is skipped, unless receive() is
    // called from here.
    virtual bool on_pdu(const Pdu& pdu) = 0;
    virtual void on_data(bool is_intact) = 0;  // What receive() has asked for.
    virtual void on_input_done() {}            // For this turn.
    virtual void on_sent() = 0;
    virtual void on_giving_up() {}  // Before the peer can notice. It may come twice.
    // It is closed, and has no more loans. `problem` is empty if the peer has simply gone.
    virtual void on_lost(const std::string& problem) = 0;

   protected:
    ~Handler() = default;
  };

  PduStream(SystemLoop& loop, Link link, Handler& handler);

  void set_framing(const Framing& framing) { framing_ = framing; }
  void receive(Bytes data);  // As long as the PDU's.

  template <class Layout>
  void send(Layout pdu) {
    send_header(std::as_writable_bytes(std::span(&pdu, 1)), 0);
  }
  // `data` is on loan, as for Stream::write_borrowed(). With a keeper, `mapped` has the bytes.
  template <class Layout>
  void send(Layout pdu, Bytes data, MappedBytes mapped = {}) {
    send_header(std::as_writable_bytes(std::span(&pdu, 1)), data.size());
    send_data(data, std::move(mapped));
  }
  template <class Layout>
  void send(Layout pdu, PagePipe& data) {
    send_header(std::as_writable_bytes(std::span(&pdu, 1)), data.held());
    stream_.write_piped(data);
  }
  bool takes_pipes() const { return stream_.tls() == nullptr && !framing_.has_data_digests; }
  bool prefers_mapped() const { return stream_.prefers_mapped() && !framing_.has_data_digests; }

  // For a target: tells the host, and ends with on_lost(). No further input is looked at.
  void terminate(const Violation& violation);
  bool takes_input() const { return stream_.is_open() && problem_.empty(); }
  Link release() { return {stream_.release(), framing_}; }  // Between two PDUs.

  Stream& stream() { return stream_; }
  const Stream& stream() const { return stream_; }

 private:
  void on_input() override;
  void on_sent() override;
  void on_closed(int error) override;

  bool take_pdu();
  bool take_data();
  void send_header(Bytes header, std::size_t data_length);
  void send_data(Bytes data, MappedBytes mapped);
  void lose();

  Handler& handler_;
  Framing framing_;
  ConstBytes header_;  // Of the PDU that the handler is looking at.
  Bytes target_;
  std::size_t bytes_to_skip_ = 0;
  bool owes_digest_ = false;
  std::string problem_;
  Stream stream_;
  Timer last_words_limit_;
};

}  // namespace farblk::nvme
