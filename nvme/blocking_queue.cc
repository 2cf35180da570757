#include "nvme/blocking_queue.h"

#include <fmt/format.h>

#include <thread>

#include "core/memory.h"
#include "farblk/error.h"

namespace farblk::nvme {

BlockingQueue::BlockingQueue(const Uri& server, const nvmf_connect_data& names,
                             std::uint16_t number, std::uint16_t size)
    : socket_(server, "cannot open " + server.to_string()) {
  socket_.send(
      as_wire(GreetingPdu{{PduType::greeting, 0, sizeof(GreetingPdu), 0, sizeof(GreetingPdu)}}));
  const auto welcome = socket_.receive<GreetingPdu>();
  if (welcome.header.type != PduType::welcome || welcome.alignment != 0 || welcome.limit == 0)
    reject("the server does not speak NVMe/TCP as we do");
  longest_data_pdu_ = welcome.limit;
  nvmf_connect_data own = names;
  controller_ = call({.opcode = kFabricsOpcode,
                      .namespace_id = nvme_fabrics_type_connect,
                      .dword10 = std::uint32_t{number} << 16,
                      .dword11 = (size - 1U) | kNoFlowControl},
                     std::as_writable_bytes(std::span(&own, 1)));
}

std::uint64_t BlockingQueue::call(Submission command, Bytes data) {
  const std::uint32_t sent = command.sends_data() ? data.size() : 0;
  command.data_length = data.size();
  if (sent != 0) command.data_place = kDataInCapsule;
  constexpr std::uint8_t kLength = sizeof(CommandPdu);
  socket_.send(as_wire(CommandPdu{
      {PduType::command, 0, kLength, sent != 0 ? kLength : std::uint8_t{0}, kLength + sent},
      command}));
  socket_.send(data.first(sent));

  auto piece = socket_.receive<DataPdu>();  // A response is just as long.
  for (; piece.header.type == PduType::data_to_host; piece = socket_.receive<DataPdu>()) {
    if (piece.header.data_offset != sizeof piece || !fits(piece.offset, piece.length, data.size()))
      reject("the server's data is malformed");
    socket_.receive_into(data.subspan(piece.offset, piece.length));
    if ((piece.header.flags & kIsSuccess) != 0) return 0;
  }
  if (piece.header.type != PduType::response) reject("the server's answer is malformed");
  const auto response = from_wire<ResponsePdu>(as_wire(piece));
  if (const Status status = response.shifted_status >> 1; status != kSuccess) {
    throw Error(ENOENT, socket_.action(),
                fmt::format("the server refused, with status {:#x}", status & ~NVME_SC_DNR),
                "see its log");
  }
  return response.result;
}

std::uint64_t BlockingQueue::property(std::uint32_t offset) {
  return call({.opcode = kFabricsOpcode,
               .namespace_id = nvme_fabrics_type_property_get,
               .dword10 = offset == NVME_REG_CAP ? 1U : 0U,
               .dword11 = offset});
}

void BlockingQueue::configure(std::uint32_t value, std::uint32_t awaited_state) {
  call({.opcode = kFabricsOpcode,
        .namespace_id = nvme_fabrics_type_property_set,
        .dword11 = NVME_REG_CC,
        .dword12 = value});
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while ((property(NVME_REG_CSTS) & awaited_state) != awaited_state) {
    if (std::chrono::steady_clock::now() > deadline)
      reject("its controller has not followed within a minute");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void BlockingQueue::reject(std::string_view why) const {
  throw Error(EPROTO, socket_.action(), why);
}

}  // namespace farblk::nvme
