// Every option gets the answer that the NBD specification gives it, and a refusal ends nothing.
#include "nbd/negotiation.h"
#include "tests/nbd/fixture.h"

namespace farblk::nbd {
namespace {

class NbdOptions : public ServerFixture {
 protected:
  void SetUp() override { start(); }

  RawClient greeted() {
    RawClient client = connect();
    client.greet();
    return client;
  }

  static std::string querying(const std::string& name, const std::vector<std::string>& queries) {
    std::string data = RawClient::counted(name);
    data += text_of(as_wire(Be32(queries.size())));
    for (const std::string& query : queries) data += RawClient::counted(query);
    return data;
  }
};

TEST_F(NbdOptions, ListsExports) {
  const auto answers = greeted().ask(Option::list);
  ASSERT_EQ(answers.size(), 3);
  EXPECT_EQ(answers[0].data, RawClient::counted("disk"));
  EXPECT_EQ(answers[1].data, RawClient::counted("view"));
}

TEST_F(NbdOptions, InfoTellsSizeFlagsBlockSizesAndTheDefaultExportsName) {
  disk->shape.block_size = 4096;
  const std::string wants_name("\0\1\0\1", 4);
  const auto answers = greeted().ask(Option::info, RawClient::counted("") + wants_name);
  ASSERT_EQ(answers.size(), 4);
  const auto info = from_wire<ExportInfo>(bytes_of(answers[0].data).subspan(2));
  EXPECT_EQ(info.size, kDiskSize);
  EXPECT_EQ(info.flags, 0x0d6d);
  const auto sizes = from_wire<BlockSizeInfo>(bytes_of(answers[1].data).subspan(2));
  EXPECT_EQ(sizes.minimum, 4096);
  EXPECT_EQ(sizes.maximum, 32 << 20);
  EXPECT_EQ(answers[2].data.substr(2), "disk");
  EXPECT_EQ(server->client_count(), 0);
}

TEST_F(NbdOptions, RefusalsLeaveTheConnectionUsable) {
  RawClient client = greeted();
  const auto go = [&](const std::string& data) { return client.result_of(Option::go, data); };
  EXPECT_EQ(client.result_of(static_cast<Option>(4242), "data"), OptionReply::unsupported);
  EXPECT_EQ(client.result_of(Option::list, "data"), OptionReply::invalid);
  EXPECT_EQ(client.result_of(Option::start_tls), OptionReply::policy);
  EXPECT_EQ(client.result_of(Option::set_meta_context, querying("disk", {})), OptionReply::invalid);
  EXPECT_EQ(go(RawClient::naming("other")), OptionReply::unknown_export);
  EXPECT_EQ(go(RawClient::naming("broken")), OptionReply::unknown_export);
  EXPECT_EQ(go(RawClient::naming(std::string("disk\0x", 6))), OptionReply::invalid);
  EXPECT_EQ(go(RawClient::naming(std::string(4097, 'x'))), OptionReply::too_big);
  EXPECT_EQ(go(std::string(1 << 20, 'x')), OptionReply::too_big);
  EXPECT_EQ(go(""), OptionReply::invalid);
  EXPECT_EQ(go("\xff\xff\xff\xff"), OptionReply::invalid);
  EXPECT_EQ(go(RawClient::naming("disk") + "x"), OptionReply::invalid);
  EXPECT_EQ(go(RawClient::naming("disk")), OptionReply::ack);
  EXPECT_EQ(client.write(0, "alive"), 0);
}

TEST_F(NbdOptions, ExportNamePadsUnlessAskedNotTo) {
  RawClient old = connect();
  old.greet(0);
  old.send_option(Option::export_name, "disk");
  EXPECT_EQ(old.receive<ExportInfo>().size, kDiskSize);
  EXPECT_EQ(old.receive(124), std::string(124, 0));
  EXPECT_EQ(old.write(0, "old"), 0);

  RawClient recent = greeted();
  recent.send_option(Option::export_name, "");
  EXPECT_EQ(recent.receive<ExportInfo>().size, kDiskSize);
  EXPECT_EQ(recent.read(0, 3), "old");
}

TEST_F(NbdOptions, ClosesWhereNoAnswerIsPossible) {
  RawClient unknown = greeted();
  unknown.send_option(Option::export_name, "other");
  EXPECT_TRUE(unknown.sees_end());

  RawClient strange = connect();
  strange.greet(0x100);
  EXPECT_TRUE(strange.sees_end());

  RawClient garbled = greeted();
  garbled.send(bytes_of("GET / HTTP/1.1\r\n"));
  EXPECT_TRUE(garbled.sees_end());

  RawClient leaving = greeted();
  EXPECT_EQ(leaving.result_of(Option::abort), OptionReply::ack);
  EXPECT_TRUE(leaving.sees_end());
}

TEST_F(NbdOptions, ListsAndSetsTheAllocationContext) {
  RawClient client = greeted();
  const auto contexts = [&](Option option, const std::vector<std::string>& queries) {
    return client.ask(option, querying("disk", queries)).size() - 1;
  };
  EXPECT_EQ(client.result_of(Option::structured_reply), OptionReply::ack);
  EXPECT_EQ(contexts(Option::list_meta_context, {}), 1);
  EXPECT_EQ(contexts(Option::list_meta_context, {"base:"}), 1);
  EXPECT_EQ(contexts(Option::list_meta_context, {"qemu:"}), 0);
  EXPECT_EQ(contexts(Option::set_meta_context, {}), 0);
  EXPECT_EQ(contexts(Option::set_meta_context, {"base:"}), 0);
  EXPECT_EQ(contexts(Option::set_meta_context, {"x:y", "base:allocation", "base:allocation"}), 1);

  // The choice was made for another export.
  EXPECT_EQ(client.result_of(Option::go, RawClient::naming("view")), OptionReply::ack);
  client.request(Command::block_status, 0, 4096);
  EXPECT_EQ(client.answer(), EINVAL);
}

TEST_F(NbdOptions, TakesItsInputInAnyPieces) {
  std::string input(text_of(as_wire(Be32(kFixedNewstyle))));
  input += text_of(as_wire(OptionHeader{kOptionMagic, 7, 10}));
  input += RawClient::naming("disk");
  Negotiation negotiation(*this, {}, false);
  std::size_t used = 0;
  for (std::size_t end = 1; end <= input.size(); ++end) {
    EXPECT_EQ(negotiation.next(), Negotiation::Next::negotiate);
    used += negotiation.feed(bytes_of(input).subspan(used, end - used));
  }
  EXPECT_EQ(negotiation.next(), Negotiation::Next::transmit);
  EXPECT_EQ(negotiation.offer().name, "disk");
}

}  // namespace
}  // namespace farblk::nbd
