// The two ways to open an export: RNBD's, which a Linux kernel uses, and ours, which adds evidence.
#pragma once

#include "daemon/exports/intent.h"
#include "farblk/server.h"
#include "protocol/block_extensions.h"

namespace farblk {

struct OpenAttempt {
  OpenRequest request;
  Intent intent;
};

class ClientDialect {
 public:
  // Null unless the type is that of an open.
  static const ClientDialect* of_open(std::uint32_t message_type);

  // The intent lacks what the session knows about its peers. Empty if the request is malformed.
  virtual std::optional<OpenAttempt> read_open(const Session& session, Request request) const = 0;
  virtual void answer_open(const Session& session, Request request, const std::string& name,
                           const OpenReply& reply) const = 0;

 protected:
  ~ClientDialect() = default;
};

// Pads with zeroes, so that nothing of an earlier request goes out with the reply.
void answer_with(Request request, ConstBytes reply);

}  // namespace farblk
