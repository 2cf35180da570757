#pragma once

#include "block/completer.h"
#include "nvme/pdu_stream.h"

namespace farblk::nvme {

// A host's end of an I/O queue. It does read, write and flush, and fails other requests with
// ENOTSUP. It takes any buffer and does not reconnect: once the server is lost, all I/O fails.
class LoadQueue final : public Disk, private PduStream::Handler {
 public:
  struct Terms {
    Geometry geometry;
    std::uint32_t capsule_data = 0, longest_data_pdu = 0;
    std::uint16_t depth = 0;  // Further requests wait here.
    std::shared_ptr<void> controller;
  };
  LoadQueue(SystemLoop& loop, Fd socket, Terms terms);

  Geometry geometry() const override { return terms_.geometry; }
  void submit(Io& io) override;

 private:
  struct Slot {
    Io* io = nullptr;
    std::uint64_t lent_until = 0;  // The stream's sent_bytes() that ends the loan of its data.
  };

  bool on_pdu(const Pdu& pdu) override;
  void on_data(bool is_intact) override;
  void on_sent() override;
  void on_lost(const std::string& /*problem*/) override { fail(ECONNRESET); }

  void send_command(Io& io);
  bool take_response(const ResponsePdu& response);
  void take_data_pdu(const Pdu& pdu);
  Slot* slot_of(std::uint16_t id);
  void finish(std::uint16_t id, int error);
  void fail(int error);

  Terms terms_;
  Completer completer_;
  std::vector<Slot> slots_;  // By the command's id.
  std::vector<std::uint16_t> free_ids_;
  List<Io> waiting_;
  std::optional<std::uint16_t> ends_with_its_data_;
  bool waits_for_send_ = false;
  PduStream pdus_;
};

}  // namespace farblk::nvme
