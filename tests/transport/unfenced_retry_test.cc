// A kernel client retries on another path without a fence. Raw TCP peers play it here, since they
// can time a retry to the turn.
#include <sys/socket.h>

#include "core/net/socket.h"
#include "core/net/uri.h"
#include "protocol/handshake.h"
#include "protocol/tcp_frame.h"
#include "tests/transport/fixture.h"

namespace farblk {
namespace {

class UnfencedPath {
 public:
  UnfencedPath(const std::string& listener, const Uuid& id) {
    const Uri uri = Uri::parse(listener);
    const SocketAddress address = resolve(uri.host, uri.port).front();
    socket_.reset(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
    EXPECT_EQ(connect(socket_.get(), address.get(), address.size()), 0);
    disable_nagle(socket_.get());
    put(bytes_of(kStreamMagic));
    put_frame(FrameType::hello, encode(Hello{.incarnation = {.path = id},
                                             .may_create_session = true,
                                             .session_name = "raw",
                                             .service = "test"}));
  }

  void write_in_first_slot(std::string_view header) {
    put_frame(FrameType::write, bytes_of(header));
  }

 private:
  void put(ConstBytes bytes) {
    EXPECT_EQ(send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  }
  void put_frame(FrameType type, ConstBytes body) {
    const FrameHeader header{.type = type, .body_size = static_cast<std::uint16_t>(body.size())};
    put(bytes_of(std::string(text_of(wire_bytes(header))).append(text_of(body))));
  }

  Fd socket_;
};

TEST_F(Transport, AnUnfencedRetryNeverRunsAfterALaterOne) {
  const Listener raw = server->listen("tcp://127.0.0.1:0");
  const auto paths = [&] {
    return service.sessions.empty() ? 0 : service.sessions[0].paths().size();
  };
  std::deque<UnfencedPath> path;
  while (path.size() < 3) {
    path.emplace_back(raw.uri(), loop.random_uuid());
    await([&] { return paths() == path.size(); });
  }
  path[0].write_in_first_slot("original");
  const Request original = next_request();
  path[1].write_in_first_slot("first retry");
  await([&] { return paths() == 2; });

  // The slot comes free in the turn in which the second retry arrives.
  path[2].write_in_first_slot("second retry");
  resp_rdma(original, 0);
  const Request retry = next_request();
  EXPECT_EQ(text_of(retry.header()), "second retry");
  EXPECT_EQ(paths(), 1U);
  resp_rdma(retry, 0);

  path[2].write_in_first_slot("new");
  const Request next = next_request();
  EXPECT_EQ(text_of(next.header()), "new");
  resp_rdma(next, 0);
}

}  // namespace
}  // namespace farblk
