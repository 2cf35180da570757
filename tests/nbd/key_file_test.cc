// A key file reads as people save it, and its errors give the line but never the key.
#include <gtest/gtest.h>

#include "core/net/tls_credentials.h"

namespace farblk {
namespace {

constexpr std::string_view kHexKey = "00112233445566778899aabbccddeeff";

TEST(KeyFile, TakesCommentsAndWindowsHabits) {
  const std::string hex(kHexKey);
  const auto keys =
      parse_preshared_keys("\xef\xbb\xbf# Ours\r\nalice:" + hex + "\r\n\r\n bob : " + hex, "keys");
  ASSERT_EQ(keys.size(), 2);
  EXPECT_EQ(keys.at("alice").size(), 16);
  EXPECT_EQ(keys.at("bob").back(), std::byte{0xff});
}

TEST(KeyFile, NamesTheBadLine) {
  const std::string hex(kHexKey);
  const std::string good = "alice:" + hex;
  for (const std::string& bad :
       {hex, ":" + hex, "bob:" + hex + "z", "b\x01:" + hex, good, "bob:" + hex.substr(0, 30)}) {
    try {
      parse_preshared_keys(std::string(good).append("\n").append(bad), "keys");
      ADD_FAILURE() << bad;
    } catch (const Error& error) {
      const std::string_view message = error.what();
      EXPECT_TRUE(message.starts_with("keys:2: ")) << message;
      EXPECT_EQ(message.find("0011"), std::string_view::npos);
    }
  }
}

}  // namespace
}  // namespace farblk
