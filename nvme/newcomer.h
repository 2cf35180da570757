// A connection until its Connect is granted, which tells whose queue it is.
#pragma once

#include "core/loop/lifeline.h"
#include "core/net/socket.h"
#include "core/net/tls_credentials.h"
#include "nvme/connect.h"
#include "nvme/queue.h"

namespace farblk::nvme {

// Who is at the other end of a queue, and what it has asked for.
struct Applicant {
  Peer peer;
  std::shared_ptr<const TlsProof> proof;  // Null without TLS.
  SocketAddress listener;
  Connect connect;
};

std::string describe_host(const Peer& peer);  // For the log.

class Newcomer final : private Queue::Executor {
 public:
  struct Setup {
    Fd socket;
    std::shared_ptr<const TlsCredentials> credentials;  // Null for plain text.
    std::shared_ptr<MemoryPool> pool;
    Duration time_limit{};
    // Both are called from the loop, and may destroy it. The first wants refuse() or admit().
    std::function<void()> applies, gone;
  };
  Newcomer(SystemLoop& loop, Setup setup);  // Throws if TLS cannot be started.

  const Applicant& applicant() const { return applicant_; }
  // For either of the next two. A host that has misbehaved or gone meanwhile is not.
  bool is_waiting();
  void refuse(const ConnectFailure& failure);
  Queue::Setup admit();  // For the queue that takes the connection over.
  void abandon(std::string_view why);

 private:
  Status prepare(Command& command) override;
  void execute(Command& command) override;
  void on_closed() override;

  SystemLoop& loop_;
  Setup setup_;
  Applicant applicant_;
  Queue queue_;
  Command* connect_ = nullptr;
  Timer deadline_;
  Lifeline lifeline_;
};

}  // namespace farblk::nvme
