// All that differs for a mapping between farblkd and Linux's rnbd_server.
#pragma once

#include "block/disk.h"
#include "protocol/block_extensions.h"

namespace farblk {

class ServerDialect;

// An export as the current session has it open.
struct RemoteDevice {
  const ServerDialect* dialect = nullptr;
  std::uint32_t id = 0;
  std::uint32_t max_trim = kMaxRange;  // 0 if the server cannot trim.
  bool writes_are_durable = false;
};

// A message other than I/O.
struct Question {
  std::vector<std::byte> message;
  std::size_t reply_size = 0;
};

struct OpenAnswer {
  // Its error is ESTALE if the disk is not as the request expected.
  OpenReply reply;
  // If the server has opened the export, even if we cannot accept it.
  std::optional<RemoteDevice> device;
};

class ServerDialect {
 public:
  static const ServerDialect& of(const Peer& server);

  virtual std::optional<Question> greeting() const = 0;  // The first message of a session.
  virtual Question open(const OpenRequest& request) const = 0;
  virtual OpenAnswer read_open_answer(const OpenRequest& request, int error,
                                      ConstBytes bytes) const = 0;
  virtual Question close(std::uint32_t device, bool keep_claim) const = 0;
  // These three are empty if the server knows no such question.
  virtual std::optional<Question> join(const Uuid& group) const = 0;  // Answered like an open.
  virtual std::optional<Question> query_size(std::uint32_t device) const = 0;
  virtual std::optional<Question> list(std::uint32_t first) const = 0;

  // The result of a request that this server cannot be asked.
  virtual std::optional<int> result_without_server(const Io& io,
                                                   const RemoteDevice& device) const = 0;
  virtual bool needs_zeroes_as_data() const = 0;

 protected:
  ~ServerDialect() = default;
};

}  // namespace farblk
