#include "core/net/local_peer.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "core/net/socket.h"

namespace farblk {
namespace {

class LocalPeer : public testing::Test {
 protected:
  void SetUp() override {
    const SocketAddress address = SocketAddress::local_of(listener_.get());
    ASSERT_EQ(connect(client_.get(), address.get(), address.size()), 0);
    accepted_.reset(accept(listener_.get(), nullptr, nullptr));
    ASSERT_TRUE(accepted_);
  }

  Fd listener_ = listen_on(Uri::parse("tcp://127.0.0.1:0"), 1);
  Fd client_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  Fd accepted_;
};

TEST_F(LocalPeer, IsTheOwnerOfItsSocket) {
  EXPECT_EQ(user_of_peer(accepted_.get()), geteuid());
  EXPECT_EQ(users_connected_to(SocketAddress::local_of(listener_.get()).port()),
            std::vector<std::uint32_t>{geteuid()});
}

TEST_F(LocalPeer, IsNotRootOnceItHasClosed) {
  client_.reset();
  EXPECT_EQ(user_of_peer(accepted_.get()), Peer::kUnknownUser);
}

}  // namespace
}  // namespace farblk
