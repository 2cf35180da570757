// Text, addresses and state files, as people and damage present them.
#include "core/text.h"

#include <gtest/gtest.h>

#include "core/net/uri.h"
#include "core/process/state_file.h"
#include "core/system.h"

namespace farblk {
namespace {

TEST(Text, OnlyHarmlessCharactersStay) {
  EXPECT_EQ(printable("a \"b\" é 日本"), "a \"b\" é 日本");
  EXPECT_EQ(printable("\x1b[2J\n\x7f"), "\\x1b[2J\\x0a\\x7f");
  EXPECT_EQ(printable("\xc2\x9b \xc0\xaf \xed\xa0\x80 \xe6"),
            "\\xc2\\x9b \\xc0\\xaf \\xed\\xa0\\x80 \\xe6");
}

TEST(Text, NothingReordersOrBreaksALine) {
  EXPECT_EQ(printable("\u2028"), "\\xe2\\x80\\xa8");
  EXPECT_EQ(printable(std::string{'\xe2', '\x80', '\xae'}), "\\xe2\\x80\\xae");
}

TEST(Text, SizesAndTimes) {
  EXPECT_EQ(parse_size("128K"), 128U << 10);
  EXPECT_EQ(parse_size("1 MiB"), 1U << 20);
  EXPECT_EQ(parse_size("1.5T"), 3ULL << 39);
  EXPECT_EQ(parse_size("0.05k"), 51U);
  EXPECT_EQ(parse_size("\u00a010\u00a0Gi"), 10ULL << 30);
  for (const char* bad :
       {"", "K", "-1", "1.5", "1.M", ".5M", "1,5M", "1.2.3M", "1X", "1KK", "99999999P"})
    EXPECT_FALSE(parse_size(bad)) << bad;
  EXPECT_EQ(parse_seconds("0.25"), std::chrono::milliseconds(250));
  EXPECT_EQ(parse_seconds("250ms"), std::chrono::milliseconds(250));
  for (const char* bad : {"", "-1", "nan", "inf", "1h"}) EXPECT_FALSE(parse_seconds(bad)) << bad;
  EXPECT_EQ(format_size(1536), "1.5 KiB");
}

TEST(Checksum, IsCrc32cAndContinues) {
  EXPECT_EQ(crc32c(bytes_of("123456789")), 0xe3069283);
  EXPECT_EQ(crc32c(bytes_of("6789"), crc32c(bytes_of("12345"))), 0xe3069283);
}

TEST(Uri, FormsAreReadAndPrintedBack) {
  for (const auto& [given, printed] : std::initializer_list<std::pair<const char*, const char*>>{
           {"TCP://host", "tcp://host:1234"},
           {"tls://key@[::1]:7", "tls://key@[::1]:7"},
           {"verbs://h?port=1&dev=x", "verbs://h:1236?dev=x&port=1"},
           {"nbd+unix:///a%20b?socket=/s%26t", "nbd+unix:///a%20b?socket=/s%26t"},
           {"ip:192.0.2.1@ip:192.0.2.2?standby", "rdma://192.0.2.2:1234?src=192.0.2.1&standby"},
           {"gid:fe80::1", "rdma://[fe80::1]:1234?gid"}}) {
    EXPECT_EQ(Uri::parse(given).to_string(), printed);
  }
  for (const char* bad :
       {"", "host", "ftp://h", "tcp://", "tcp://h:65536", "tcp://h:", "tcp://::1", "tcp://[::1",
        "tcp://h/x", "nbd+unix://", "nbd://h/%0", "nbd://h/%00", "ip:1@gid:2"}) {
    EXPECT_THROW(Uri::parse(bad), Error) << bad;
  }
}

TEST(StateRecord, FormatOneStaysReadable) {
  const std::string body = "farblk-state 1\ncount 7\nname a b%0a%25\n";
  StateRecord record;
  record.set("count", 7);
  record.set("name", "a b\n%");
  EXPECT_TRUE(record.serialize().starts_with(body + "crc32c "));
  const StateRecord read = StateRecord::parse(record.serialize(), "f");
  EXPECT_EQ(read.number("count"), 7U);
  EXPECT_EQ(read.text("name"), "a b\n%");
  EXPECT_THROW(read.text("other"), Error);
}

TEST(StateRecord, EveryTruncationAndFlippedBitIsNoticed) {
  StateRecord record;
  record.set("generation", 12);
  const std::string text = record.serialize();
  for (std::size_t i = 0; i < text.size(); ++i) {
    EXPECT_THROW(StateRecord::parse(text.substr(0, i), "f"), Error) << i;
    for (int bit = 0; bit < 8; ++bit) {
      std::string damaged = text;
      damaged[i] = static_cast<char>(damaged[i] ^ 1 << bit);
      EXPECT_THROW(StateRecord::parse(damaged, "f"), Error) << i;
    }
  }
}

TEST(StateRecord, FileNamesAreSafeAndDistinct) {
  EXPECT_EQ(to_file_name("../a"), "%2e%2e%2fa");
  const std::string long_name(300, 'x');
  EXPECT_NE(to_file_name(long_name + "1"), to_file_name(long_name + "2"));
  EXPECT_LT(to_file_name(long_name).size(), 200U);
}

}  // namespace
}  // namespace farblk
