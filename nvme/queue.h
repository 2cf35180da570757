// One queue, which is one connection: takes its commands, fetches their data, and sends the
// answers.
//
// It goes on reading whatever its commands wait for. A host times each command from its sending, so
// all of them have to be here, where they can be handed back in time.
#pragma once

#include "block/connection_buffers.h"
#include "core/pool.h"
#include "nvme/pdu_stream.h"

namespace farblk::nvme {

class Queue;

struct Command : Io {
  Submission entry;
  TimePoint arrival;
  std::uint32_t transfer = 0;  // The bytes that it needs or gives.
  Bytes buffer;
  MappedBytes in_file;
  void* executor = nullptr;  // These two are the executor's to use.
  std::uint32_t step = 0;

 private:
  friend Queue;
  std::unique_ptr<PagePipe> own_pipe_;
  std::uint16_t tag_ = 0;
  bool is_damaged_ = false, was_in_line_ = false, is_piped_ = false;
  std::uint32_t received_ = 0;
  std::uint64_t lent_until_ = 0;  // The stream's sent_bytes() that ends the loan of `buffer`.
};

class Queue final : private PduStream::Handler {
 public:
  // It may close the queue from any of these, but not destroy it.
  class Executor {
   public:
    // Judges a command before its data is fetched, and sets its `transfer`.
    virtual Status prepare(Command& command) = 0;
    // It has its buffer, with the host's data if any. Call answer() once, now or later.
    virtual void execute(Command& command) = 0;
    // Whether such a command would only wait, so that one buffer is enough for all of them.
    virtual bool is_held_up(bool /*is_write*/) { return false; }
    virtual void on_failure(const Command& /*command*/, Status /*status*/) {}
    virtual void on_giving_up() {}  // See PduStream.
    virtual void on_closed() = 0;   // Not after close().

   protected:
    ~Executor() = default;
  };

  struct Setup {
    std::string label;  // For the log.
    Link link;
    bool awaits_greeting = false;
    std::uint16_t id = 0, size = 1;
    bool has_flow_control = true;
    bool may_lend_pages = false;  // See PagePipe.
    std::shared_ptr<MemoryPool> pool;
  };
  Queue(SystemLoop& loop, Setup setup, Executor& executor);

  // For the Connect that has made this queue, which another has taken in.
  void accept(std::uint16_t command_id, std::uint16_t controller_id);
  void answer(Command& command, Status status, std::uint64_t result = 0);
  // Answers with kSendAgain those that have been waiting for a buffer.
  void hand_back(TimePoint arrived_before);
  bool has_commands() const { return commands_.in_use() != 0; }

  // Forgets the commands that the executor does not have.
  void close();
  bool is_open() const { return pdus_.stream().is_open(); }
  Link release() { return pdus_.release(); }
  PduStream& pdus() { return pdus_; }
  const std::string& label() const { return setup_.label; }

 private:
  struct Line {
    List<Command> waiting;
    std::size_t held = 0;  // By those that have left it.
  };

  bool on_pdu(const Pdu& pdu) override;
  void on_data(bool is_intact) override;
  void on_input_done() override;
  void on_sent() override;
  void on_giving_up() override { executor_.on_giving_up(); }
  void on_lost(const std::string& problem) override;

  void greet(const Pdu& pdu);
  bool take_command(const Pdu& pdu);
  Status judge(Command& command, std::uint32_t capsule_data);
  bool take_data_pdu(const Pdu& pdu);
  Line& line_of(const Command& command) { return command.entry.sends_data() ? writes_ : reads_; }
  bool leave_line(Line& line);
  void offer_shortcut(Command& read);
  void respond(std::uint16_t command_id, Status status, std::uint64_t result);
  void recycle(Command& command);
  void resume();
  void on_tick();

  SystemLoop& loop_;
  Setup setup_;
  Executor& executor_;
  ConnectionBuffers buffers_;
  Pool<Command> commands_;
  Line reads_, writes_;
  List<Command> fetching_, sending_;
  Command* receiving_ = nullptr;
  std::vector<std::unique_ptr<PagePipe>> spare_pipes_;
  std::size_t pipes_in_use_ = 0, pipes_being_sent_ = 0;
  std::size_t unanswered_ = 0;
  std::uint16_t head_ = 0, last_tag_ = 0;
  bool is_stalled_ = false;
  unsigned quiet_ticks_ = 0;  // Since the connection last moved.
  PduStream pdus_;
  Timer tick_;
};

}  // namespace farblk::nvme
