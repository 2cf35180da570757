// A host's end of a queue, one command at a time: enough to set a controller up.
#pragma once

#include "core/net/blocking_socket.h"
#include "nvme/wire.h"

namespace farblk::nvme {

// It uses no digests. Every call blocks, and throws if the command fails.
class BlockingQueue {
 public:
  // For the admin queue, `names` asks for any controller.
  BlockingQueue(const Uri& server, const nvmf_connect_data& names, std::uint16_t number,
                std::uint16_t size);

  std::uint16_t controller() const { return controller_; }
  std::uint32_t longest_data_pdu() const { return longest_data_pdu_; }

  // `data` is sent or filled, as the command has it. Returns its result.
  std::uint64_t call(Submission command, Bytes data = {});
  template <class Layout>
  Layout fetch(const Submission& command) {
    Layout layout{};
    call(command, std::as_writable_bytes(std::span(&layout, 1)));
    return layout;
  }
  std::uint64_t property(std::uint32_t offset);
  void configure(std::uint32_t value, std::uint32_t awaited_state);

  Fd release() { return socket_.release(); }

 private:
  [[noreturn]] void reject(std::string_view why) const;

  BlockingSocket socket_;
  std::uint32_t longest_data_pdu_ = 0;
  std::uint16_t controller_ = 0;
};

}  // namespace farblk::nvme
