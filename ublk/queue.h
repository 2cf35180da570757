#pragma once

#include <deque>

#include "block/buffer_queue.h"
#include "block/gate.h"
#include "core/loop/system_loop.h"
#include "ublk/abi.h"

namespace farblk::ublk {

// Serves one queue of a device. Each tag has one command with the driver, which answers its last
// request and ends when it has the next one. The driver ties the queue to this loop's thread.
class Queue {
 public:
  // Both are called from the loop, and must not destroy the queue.
  struct Events {
    std::function<void()> fetching;  // The device may be started now.
    std::function<void(const Error&)>
        lost;  // Once, if the driver has stopped the device or refuses us.
  };

  Queue(SystemLoop& loop, Fd channel, std::uint16_t number, std::uint16_t depth,
        std::shared_ptr<GatedDisk> view, Events events);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  void fetch();  // Once, to begin.
  // For a restart: from now on, new requests and those that fail stay unanswered. The driver gives
  // them to our successor.
  void hold();
  void fail_everything();  // Also those that the disk has not answered, and all that come.
  // `closed` runs from the loop once the disk has no request left.
  void close(std::function<void()> closed);
  // Once the device is stopped. The driver does not free its number until then.
  void close_channel();

 private:
  enum class Mode : std::uint8_t { serving, holding, failing };

  struct Tag : Io {
    Tag(Queue& owner, std::uint16_t index);

    Queue& queue;
    std::uint16_t number;
    bool has_request = false;
    std::unique_ptr<Operation> command;
  };

  void map_descriptors();
  void send(Tag& tag, std::uint32_t code, std::int32_t result);
  void on_command_ended(Tag& tag, int result);
  void serve(Tag& tag);
  void on_buffer(Tag& tag);
  void on_done(Tag& tag);
  void answer(Tag& tag, int error);
  void lose(const Error& error);

  SystemLoop& loop_;
  Fd channel_;
  std::uint16_t number_;
  std::span<Descriptor> descriptors_;
  Events events_;
  Mode mode_ = Mode::serving;
  bool is_lost_ = false;
  std::deque<Tag> tags_;
  std::shared_ptr<GatedDisk> view_;
  BufferQueue buffers_;
  Task after_fetching_;
};

}  // namespace farblk::ublk
