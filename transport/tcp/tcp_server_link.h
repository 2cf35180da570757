#pragma once

#include "transport/tcp/slot_buffers.h"
#include "transport/tcp/tcp_link.h"

namespace farblk {

class TcpServerLink final : public TcpLink<ServerLink> {
 public:
  TcpServerLink(SystemLoop& loop, Connection connection, LinkInfo info, const Welcome& welcome,
                ServerLinkEvents& events);
  ~TcpServerLink() override { TcpLink::close(); }  // Before the memory that it has lent goes.

  void respond(const LinkResponse& response) override;
  bool prefers_mapped() const override { return is_open() && stream_->prefers_mapped(); }
  bool has_delivered() override;
  void trim() override;

 private:
  struct SlotUse {
    bool busy = false;
    bool is_read = false;
    Bytes buffer;
    std::uint64_t mark = 0;
  };

  void on_frame(const Frame& frame) override;
  void on_data() override;
  std::uint64_t loan_mark(std::uint32_t slot) const override;

  ServerLinkEvents& server_events_;
  Limits limits_;
  std::optional<SlotBuffers> buffers_;
  std::vector<SlotUse> slots_;
  std::uint32_t busy_slots_ = 0;
  LinkRequest arriving_;
  std::array<std::byte, kMaxHeaderSize> arriving_header_{};
  std::uint64_t bytes_delivered_ = 0;
  std::optional<Error> setup_error_;
  Task report_setup_error_;
};

}  // namespace farblk
