// The PDUs of NVMe/TCP: through the parser alone, and through a whole server with a disk.
#include <sys/socket.h>

#include "core/check.h"
#include "core/system.h"
#include "nvme/server.h"
#include "nvme/subsystem_name.h"
#include "tests/fuzz/targets.h"
#include "tests/support/memory_disk.h"

namespace farblk::fuzz {
namespace {

using namespace nvme;

// The first byte chooses the digests.
bool run_nvme_pdu(ConstBytes input) {
  if (input.empty()) return false;
  const auto digests = std::to_integer<unsigned>(input[0]);
  const Framing framing{(digests & kHasHeaderDigest) != 0, (digests & kHasDataDigest) != 0};
  const auto parsed = parse_pdu(input.subspan(1), framing);
  const auto* pdu = std::get_if<Pdu>(&parsed);
  if (pdu == nullptr) return false;
  FARBLK_CHECK(contains(input, pdu->header) && pdu->header.size() <= pdu->before_data &&
               pdu->before_data < input.size());
  if (pdu->type == PduType::data_to_target) return !check_data_pdu(*pdu, 1, {0, 4});
  return pdu->type != PduType::greeting || std::holds_alternative<Framing>(parse_greeting(*pdu));
}

bool run_subsystem_name(ConstBytes input) {
  const auto name = SubsystemName::parse(text_of(input));
  FARBLK_CHECK(!name || name->export_name.empty() || name->nqn() == text_of(input));
  return name.has_value();
}

class MemoryNamespace final : public Namespace {
 public:
  const Description& description() const override { return description_; }
  std::shared_ptr<GatedDisk> open(EventLoop& loop) override {
    auto disk = std::make_shared<test::MemoryDisk>(loop, contents_);
    disk->observe = [geometry = in_blocks(disk->geometry())](const Io& io) {
      FARBLK_CHECK(validate(io, geometry) == 0);
    };
    return std::make_shared<GatedDisk>(loop, disk, gate_);
  }
  Health health() const override { return {}; }
  bool is_writer() const override { return true; }
  bool is_preferred() const override { return true; }
  void close(bool /*host_leaves*/, std::function<void()> done) override {
    fuzz_loop().post(std::move(done));
  }

 private:
  Description description_{"disk"};
  std::vector<std::byte> contents_ = std::vector<std::byte>(64 << 10);
  Gate gate_;
};

class OneSubsystem final : public Subsystems {
 public:
  std::vector<std::string> discover(const Peer& /*peer*/) override { return {"nqn.disk"}; }
  void connect(const Request& /*request*/, Connected connected) override {
    connected(std::make_shared<MemoryNamespace>(), {});
  }
};

std::string command_pdu(Submission entry, std::string_view data = {}) {
  constexpr std::uint8_t kLength = sizeof(CommandPdu);
  if (!data.empty()) {
    entry.data_place = kDataInCapsule;
    entry.data_length = data.size();
  }
  const CommandPdu pdu{
      {PduType::command, 0, kLength, kLength, static_cast<std::uint32_t>(kLength + data.size())},
      entry};
  return std::string(text_of(as_wire(pdu))).append(data);
}

std::string data_pdu(std::string_view data) {
  constexpr std::uint8_t kLength = sizeof(DataPdu);
  const auto size = static_cast<std::uint32_t>(data.size());
  return std::string(text_of(as_wire(DataPdu{
                         {PduType::data_to_target, kIsLast, kLength, kLength, kLength + size},
                         1,
                         1,
                         0,
                         size})))
      .append(data);
}

std::string greeting_pdu() {
  return std::string(text_of(
      as_wire(GreetingPdu{{PduType::greeting, 0, sizeof(GreetingPdu), 0, sizeof(GreetingPdu)}})));
}

std::string connect_pdu(std::uint32_t queue, std::uint16_t controller) {
  const nvmf_connect_data names{
      .cntlid = controller, .subsysnqn = "nqn.disk", .hostnqn = "nqn.host"};
  return command_pdu({.opcode = kFabricsOpcode,
                      .namespace_id = nvme_fabrics_type_connect,
                      .dword10 = queue << 16,
                      .dword11 = 31},
                     text_of(as_wire(names)));
}

class HostEnd {
 public:
  explicit HostEnd(nvme::Server& server) {
    std::array<int, 2> ends{};
    FARBLK_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    socket_.reset(ends[0]);
    server.adopt_connection(Fd(ends[1]), false);
  }

  // Returns all that the server says to it within a few turns.
  std::string say(std::string_view words) {
    send(socket_.get(), words.data(), words.size(), MSG_NOSIGNAL);
    std::string heard;
    for (int turns = 0; turns < 8; ++turns) {
      bool has_turned = false;
      fuzz_loop().after({}, [&] { has_turned = true; });
      fuzz_loop().run_until([&] { return has_turned; }, std::chrono::seconds(10));
      std::array<char, 8192> piece{};
      for (ssize_t count = 0; (count = recv(socket_.get(), piece.data(), piece.size(), 0)) > 0;)
        heard.append(piece.data(), count);
    }
    return heard;
  }

 private:
  Fd socket_;
};

// The first byte says on which connection the rest is sent: a new one, or a queue of an enabled
// controller. Its first PDU goes alone, so that the rest can follow our answer.
bool run_nvme_server(ConstBytes input) {
  if (input.empty()) return false;
  OneSubsystem subsystems;
  nvme::Server server(fuzz_loop(), subsystems, {.workers = {&fuzz_loop()}});
  std::array ends{HostEnd(server), HostEnd(server), HostEnd(server)};
  for (const std::size_t index : {1, 2}) ends[index].say(greeting_pdu());
  const std::string granted = ends[1].say(connect_pdu(0, kAnyController));
  FARBLK_CHECK(granted.size() == sizeof(ResponsePdu));
  ends[1].say(command_pdu({.opcode = kFabricsOpcode, .dword11 = NVME_REG_CC, .dword12 = 1}));
  ends[2].say(connect_pdu(1, from_wire<ResponsePdu>(bytes_of(granted)).result));

  HostEnd& end = ends[std::to_integer<std::size_t>(input[0]) % ends.size()];
  const std::string_view words = text_of(input.subspan(1));
  const std::size_t first =
      words.size() < sizeof(PduHeader)
          ? 0
          : std::min<std::size_t>(words.size(), from_wire<PduHeader>(bytes_of(words)).length);
  std::string heard = end.say(words.substr(0, first));
  heard += end.say(words.substr(first));
  bool has_ended = false;
  server.shutdown([&] { has_ended = true; });
  FARBLK_CHECK(fuzz_loop().run_until([&] { return has_ended; }, std::chrono::seconds(10)));
  if (heard.size() < sizeof(ResponsePdu)) return false;
  const auto last = from_wire<ResponsePdu>(bytes_of(heard).last(sizeof(ResponsePdu)));
  return last.header.type == PduType::response && last.shifted_status == kSuccess;
}

}  // namespace

std::vector<Target> nvme_targets() {
  const std::string block(512, 'x'), fresh(1, 0), admin(1, 1), io(1, 2);
  const Submission write{.opcode = nvme_cmd_write, .id = 1, .namespace_id = 1, .data_length = 512};
  const auto log = [](std::uint32_t id) {
    return command_pdu(
        {.opcode = nvme_admin_get_log_page, .data_length = 64, .dword10 = 15 << 16 | id});
  };
  const nvme_dsm_range range{.nlb = 8, .slba = 1};
  return {
      {"nvme_pdu",
       run_nvme_pdu,
       {fresh + greeting_pdu(), fresh + command_pdu(write, "data"), fresh + data_pdu("data")}},
      {"nvme_subsystem_name",
       run_subsystem_name,
       {"nqn.2027-01.farblk:a%20b@s:0123456789abcdef.2"}},
      {"nvme_server",
       run_nvme_server,
       {fresh + greeting_pdu() + connect_pdu(0, kAnyController),
        admin +
            command_pdu({.opcode = nvme_admin_identify, .namespace_id = 1, .data_length = 4096}) +
            log(2) + log(12) + command_pdu({.opcode = nvme_admin_async_event}) +
            command_pdu({.opcode = nvme_admin_set_features, .dword10 = 11, .dword11 = 0x900}),
        admin + command_pdu({.opcode = kFabricsOpcode, .dword11 = NVME_REG_CC, .dword12 = 0x4001}),
        io + command_pdu(write) + data_pdu(block),
        io +
            command_pdu({.opcode = nvme_cmd_dsm, .namespace_id = 1, .dword11 = 4},
                        text_of(as_wire(range))) +
            command_pdu({.opcode = nvme_cmd_write_zeroes, .namespace_id = 1, .dword12 = 3}) +
            command_pdu(
                {.opcode = nvme_cmd_read, .namespace_id = 1, .data_length = 1024, .dword12 = 1})}}};
}

}  // namespace farblk::fuzz
