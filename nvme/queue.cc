#include "nvme/queue.h"

#include <cstddef>

#include "core/log.h"

namespace farblk::nvme {
namespace {

constexpr std::size_t kLineBudget = 8 << 20;
// Commands that bring their data along never have to wait for those in a line.
constexpr std::size_t kQueueBudget = 2 * kLineBudget + std::size_t{kIoQueueSize} * kIoCapsuleData;
constexpr std::size_t kMostUnsentCopies = 1 << 20;
constexpr std::size_t kSmallestPipedRead = 128 << 10;  // Below that, the further calls cost more.
constexpr std::size_t kPipesPerQueue = 2;

constexpr std::chrono::seconds kQueueTick{1};
constexpr unsigned kTicksUntilTrim = 2;
constexpr unsigned kTicksOfBlockingOthers = 10;  // While sitting on buffers that others wait for.

}  // namespace

Queue::Queue(SystemLoop& loop, Setup setup, Executor& executor)
    : loop_(loop),
      setup_(std::move(setup)),
      executor_(executor),
      buffers_(nullptr, *setup_.pool, kQueueBudget, [this] { resume(); }),
      pdus_(loop, std::move(setup_.link), *this),
      tick_(loop, [this] { on_tick(); }) {}

void Queue::accept(std::uint16_t command_id, std::uint16_t controller_id) {
  head_ = 1;
  respond(command_id, kSuccess, controller_id);
}

// Taking commands.

bool Queue::on_pdu(const Pdu& pdu) {
  quiet_ticks_ = 0;
  if (pdu.type == PduType::host_termination) {
    on_lost(fmt::format("it has found fault with us (reason {})",
                        static_cast<int>(from_wire<TerminationPdu>(pdu.header).offence)));
  } else if (setup_.awaits_greeting) {
    greet(pdu);
  } else if (pdu.type == PduType::command || pdu.type == PduType::data_to_target) {
    is_stalled_ = !(pdu.type == PduType::command ? take_command(pdu) : take_data_pdu(pdu));
    return !is_stalled_;
  } else {
    pdus_.terminate({Offence::out_of_sequence, 0, "a PDU that a host may not send now"});
  }
  return true;
}

void Queue::greet(const Pdu& pdu) {
  const auto wish = parse_greeting(pdu);
  if (const auto* violation = std::get_if<Violation>(&wish)) return pdus_.terminate(*violation);
  const auto& framing = std::get<Framing>(wish);
  const int digests = (framing.has_header_digests ? kHasHeaderDigest : 0) |
                      (framing.has_data_digests ? kHasDataDigest : 0);
  pdus_.send(GreetingPdu{.header = {PduType::welcome},
                         .digests = static_cast<std::uint8_t>(digests),
                         .limit = kLongestTransfer});
  pdus_.set_framing(framing);
  setup_.awaits_greeting = false;
}

// This and take_data_pdu() return false if there is no room for it now.
bool Queue::take_command(const Pdu& pdu) {
  if (unanswered_ >= setup_.size) {
    pdus_.terminate({Offence::out_of_sequence, 0, "more commands than its queue has room for"});
    return true;
  }
  if (pdu.data_length > (setup_.id == 0 ? kAdminCapsuleData : kIoCapsuleData)) {
    pdus_.terminate(
        {Offence::over_limit, offsetof(PduHeader, length), "a command with too much data"});
    return true;
  }
  if (pdus_.stream().unsent_bytes() > buffers_.held() + kMostUnsentCopies) return false;
  const Bytes buffer = pdu.data_length != 0 ? buffers_.take(pdu.data_length) : Bytes();
  if (buffer.size() != pdu.data_length) return false;

  Command& command = commands_.take();
  command.entry = from_wire<CommandPdu>(pdu.header).entry;
  command.arrival = loop_.now();
  command.buffer = buffer;
  command.transfer = command.received_ = 0;
  command.is_damaged_ = command.was_in_line_ = false;
  ++unanswered_;
  if (++head_ >= setup_.size) head_ = 0;

  if (const Status status = judge(command, pdu.data_length); status != kSuccess) {
    answer(command, status);
  } else if (!buffer.empty()) {
    command.received_ = buffer.size();
    receiving_ = &command;
    pdus_.receive(buffer);
  } else if (command.transfer != 0) {
    line_of(command).waiting.push_back(command);
  } else {
    executor_.execute(command);
  }
  return true;
}

Status Queue::judge(Command& command, std::uint32_t capsule_data) {
  const Submission& entry = command.entry;
  if ((entry.flags & kFusedBits) != 0) return kInvalidField;
  if (const Status status = executor_.prepare(command); status != kSuccess) return status;
  const Status bad_length = refusal(NVME_SC_SGL_INVALID_DATA);
  if (command.transfer == 0) return capsule_data == 0 ? kSuccess : bad_length;
  if (command.transfer > kLongestTransfer) return kInvalidField;

  const bool is_in_capsule = entry.sends_data() && entry.data_place == kDataInCapsule;
  if (!is_in_capsule && entry.data_place != kDataInOwnPdus)
    return refusal(NVME_SC_SGL_INVALID_TYPE);
  if (is_in_capsule && entry.data_offset != 0) return refusal(NVME_SC_SGL_INVALID_OFFSET);
  if (capsule_data != (is_in_capsule ? entry.data_length : 0)) return bad_length;
  // Linux sends a page of ranges to trim, however few of them count.
  const bool may_be_longer = entry.opcode == nvme_cmd_dsm && entry.data_length <= kLongestTransfer;
  if (may_be_longer) command.transfer = std::max(command.transfer, entry.data_length);
  return entry.data_length == command.transfer ? kSuccess : bad_length;
}

// A write gets its buffer only now. That is most likely the one which the last write has left warm.
bool Queue::take_data_pdu(const Pdu& pdu) {
  const auto piece = from_wire<DataPdu>(pdu.header);
  Command* command = nullptr;
  for (Command& one : fetching_) command = one.tag_ == piece.tag ? &one : command;
  const auto violation =
      command == nullptr
          ? Violation{Offence::bad_field, offsetof(DataPdu, tag), "data that we have not asked for"}
          : check_data_pdu(pdu, command->entry.id,
                           {command->received_, command->transfer - command->received_});
  if (violation) {
    pdus_.terminate(*violation);
    return true;
  }
  if (command->buffer.empty()) command->buffer = buffers_.take(command->transfer);
  if (command->buffer.empty()) return false;
  command->received_ += piece.length;
  receiving_ = command;
  pdus_.receive(command->buffer.subspan(piece.offset, piece.length));
  return true;
}

void Queue::on_data(bool is_intact) {
  quiet_ticks_ = 0;
  Command& command = *std::exchange(receiving_, nullptr);
  command.is_damaged_ |= !is_intact;
  if (command.received_ < command.transfer) return;
  command.unlink();
  if (!command.is_damaged_) return executor_.execute(command);
  log::warning("{} has sent data whose digest is wrong; check the network", setup_.label);
  answer(command, NVME_SC_TRAN_TPORT_ERROR);
}

// The lines.

void Queue::on_input_done() {
  if (!tick_.is_running()) tick_.start(kQueueTick);
  while (is_open() && leave_line(writes_)) {
  }
  constexpr std::size_t kLeastWork = 1024;
  for (std::size_t work = 0; is_open() && !reads_.waiting.empty();) {
    if (work >= Stream::kSharePerTurn) return pdus_.stream().yield();
    work += std::max(Stream::share_of_read(reads_.waiting.front().transfer), kLeastWork);
    // The socket is full anyway, and waiting for a pipe is cheaper than copying.
    if (pipes_being_sent_ == kPipesPerQueue || pdus_.stream().should_wait_for_room() ||
        !leave_line(reads_))
      return;
  }
}

// Returns whether there was room for its first.
bool Queue::leave_line(Line& line) {
  if (line.waiting.empty()) return false;
  Command& command = line.waiting.front();
  const bool is_write = &line == &writes_;
  const std::size_t wanted = line.held + command.transfer;
  if (wanted > kLineBudget || (line.held != 0 && wanted > ConnectionBuffers::kAllowance &&
                               executor_.is_held_up(is_write))) {
    return false;
  }
  if (!is_write) command.buffer = buffers_.take(command.transfer);
  if (!is_write && command.buffer.empty()) return false;
  line.held = wanted;
  command.was_in_line_ = true;
  command.unlink();
  if (!is_write) {
    offer_shortcut(command);
    executor_.execute(command);
    return true;
  }
  command.tag_ = ++last_tag_;
  fetching_.push_back(command);
  pdus_.send(
      DataPdu{{PduType::ready_for_data}, command.entry.id, command.tag_, 0, command.transfer});
  return true;
}

// Either way, a disk can spare us a copy of the data.
void Queue::offer_shortcut(Command& read) {
  if (setup_.id == 0) return;
  const bool suits_pipe = read.transfer >= kSmallestPipedRead &&
                          read.offset % kPageSize + read.transfer <= PagePipe::kCapacity;
  if (suits_pipe && setup_.may_lend_pages && pdus_.takes_pipes() &&
      pipes_in_use_ < kPipesPerQueue) {
    if (spare_pipes_.empty()) spare_pipes_.push_back(PagePipe::make());
    read.own_pipe_ = std::move(spare_pipes_.back());
    spare_pipes_.pop_back();
  }
  read.pipe = read.own_pipe_.get();
  pipes_in_use_ += read.pipe != nullptr ? 1 : 0;
  if (read.pipe == nullptr && pdus_.prefers_mapped()) read.mapped = &read.in_file;
}

void Queue::hand_back(TimePoint arrived_before) {
  for (Line* line : {&reads_, &writes_}) {
    while (!line->waiting.empty() && line->waiting.front().arrival < arrived_before)
      answer(*line->waiting.pop_front(), kSendAgain);
  }
}

void Queue::resume() {
  if (is_stalled_ || !reads_.waiting.empty() || !writes_.waiting.empty()) pdus_.stream().wake();
}

// Answering.

void Queue::answer(Command& command, Status status, std::uint64_t result) {
  --unanswered_;
  if (status != kSuccess && status != kSendAgain) executor_.on_failure(command, status);
  if (!pdus_.takes_input()) return recycle(command);
  if (pdus_.stream().unsent_bytes() == 0) quiet_ticks_ = 0;  // Until now the wait was the disk's.
  if (status != kSuccess || command.entry.sends_data() || command.transfer == 0) {
    respond(command.entry.id, status, result);
    return recycle(command);
  }
  const bool needs_response = setup_.has_flow_control || result != 0;
  const auto flags = static_cast<std::uint8_t>(kIsLast | (needs_response ? 0 : kIsSuccess));
  const DataPdu header{{PduType::data_to_host, flags}, command.entry.id, 0, 0, command.transfer};
  command.is_piped_ = command.own_pipe_ && command.own_pipe_->is_loaded();
  pipes_being_sent_ += command.is_piped_ ? 1 : 0;
  command.is_piped_ ? pdus_.send(header, *command.own_pipe_)
                    : pdus_.send(header, command.buffer, std::exchange(command.in_file, {}));
  command.lent_until_ = pdus_.stream().written_bytes();
  sending_.push_back(command);
  if (needs_response) respond(command.entry.id, status, result);
}

void Queue::respond(std::uint16_t command_id, Status status, std::uint64_t result) {
  constexpr std::uint16_t kNoHead = 0xffff;
  pdus_.send(ResponsePdu{.result = result,
                         .head = setup_.has_flow_control ? head_ : kNoHead,
                         .queue = setup_.id,
                         .id = command_id,
                         .shifted_status = static_cast<std::uint16_t>(status << 1)});
}

void Queue::on_sent() {
  quiet_ticks_ = 0;
  while (!sending_.empty() && sending_.front().lent_until_ <= pdus_.stream().sent_bytes())
    recycle(*sending_.pop_front());
  resume();
}

void Queue::recycle(Command& command) {
  if (command.was_in_line_) line_of(command).held -= command.transfer;
  buffers_.give_back(std::exchange(command.buffer, {}));
  command.in_file.keeper.reset();
  command.mapped = nullptr;
  command.pipe = nullptr;
  if (auto pipe = std::move(command.own_pipe_)) {
    --pipes_in_use_;
    pipes_being_sent_ -= std::exchange(command.is_piped_, false) ? 1 : 0;
    if (pipe->is_reusable()) spare_pipes_.push_back(std::move(pipe));
  }
  commands_.give_back(command);
  resume();
}

// The end.

void Queue::on_lost(const std::string& problem) {
  if (!problem.empty()) log::warning("dropped {}: {}", setup_.label, problem);
  close();
  executor_.on_closed();
}

void Queue::close() {
  pdus_.stream().close();
  tick_.cancel();
  buffers_.stop_waiting();
  if (receiving_ != nullptr) fetching_.push_back(*std::exchange(receiving_, nullptr));
  for (List<Command>* list : {&reads_.waiting, &writes_.waiting, &fetching_, &sending_}) {
    while (Command* command = list->pop_front()) recycle(*command);
  }
}

// Runs only while the connection is in use, so that an idle one costs nothing.
void Queue::on_tick() {
  ++quiet_ticks_;
  const bool waits_for_host =
      receiving_ != nullptr || !fetching_.empty() || pdus_.stream().unsent_bytes() != 0;
  if (waits_for_host && quiet_ticks_ >= kTicksOfBlockingOthers && buffers_.are_needed_by_others())
    return on_lost("it has stalled while holding buffers that other hosts need");
  if (buffers_.held() == 0 && !is_stalled_ && reads_.waiting.empty() && writes_.waiting.empty() &&
      quiet_ticks_ >= kTicksUntilTrim) {
    buffers_.trim();
    spare_pipes_.clear();
    return pdus_.stream().trim();
  }
  tick_.start(kQueueTick);
  resume();  // The pool may have room again.
}

}  // namespace farblk::nvme
