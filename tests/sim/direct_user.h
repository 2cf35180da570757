// An NBD client on the daemon's own listener, from where the front-end hands its requests to the
// block layer. It now and then drops its connection, and sends what was in flight again.
#pragma once

#include <cstring>
#include <list>

#include "daemon/volume/direct_writer.h"
#include "tests/sim/server.h"
#include "tests/sim/user.h"

namespace farblk::sim {

class DirectUser {
 public:
  DirectUser(World& world, SimServer& server, Ledger& ledger, std::uint16_t number,
             bool holds_others)
      : world_(world),
        server_(server),
        ledger_(ledger),
        number_(number),
        holds_others_(holds_others) {
    connect();
    act();
  }

  void leave() {
    life_.reset();
    drop_connection();
  }
  bool has_left() const { return connections_.empty(); }

 private:
  static constexpr std::size_t kUsedBlocks =
      3;  // Few, so that a late write soon meets a newer one.

  struct Write : Io {
    DirectUser* user = nullptr;
    const GatedDisk* connection = nullptr;
    std::array<std::byte, kBlockSize> contents{};
  };

  void connect() { connections_.push_back(writer_->open(server_.worker(), server_.offer(), {})); }

  void drop_connection() {
    const auto dead = std::prev(connections_.end());
    if (holds_others_) (*dead)->hold_others();
    (*dead)->close([this, dead] { connections_.erase(dead); });
    busy_ = {};
  }

  void act() {
    world_.after(world_.up_to(world_.one_in(4) ? 100ms : 1ms), &server_.worker(), life_,
                 [this] { act(); });
    if (world_.one_in(30)) {
      drop_connection();
      connect();
    }
    const std::size_t block = world_.below(kUsedBlocks);
    if (std::exchange(busy_[block], true)) return;
    Write& write = writes_.emplace_back();
    const Stamp stamp{++ledger_.last_serial, static_cast<std::uint16_t>(block), number_};
    std::memcpy(write.contents.data(), &stamp, sizeof stamp);
    write.user = this;
    write.connection = connections_.back().get();
    write.kind = IoKind::write;
    write.offset = block * kBlockSize;
    write.length = kBlockSize;
    write.data = write.contents.data();
    write.done = [](Io& io) { static_cast<Write&>(io).user->on_done(static_cast<Write&>(io)); };
    connections_.back()->submit(write);
  }

  void on_done(const Write& write) {
    if (write.connection == connections_.back().get()) busy_[write.offset / kBlockSize] = false;
    writes_.remove_if([&](const Write& other) { return &other == &write; });
  }

  World& world_;
  SimServer& server_;
  Ledger& ledger_;
  std::uint16_t number_;
  bool holds_others_;
  std::shared_ptr<DirectWriter> writer_ =
      std::make_shared<DirectWriter>(server_.offer()->volume, false);
  std::array<bool, kUsedBlocks> busy_{};
  std::list<Write> writes_;
  std::list<std::shared_ptr<GatedDisk>> connections_;  // The last is the live one.
  Life life_ = new_life();
};

}  // namespace farblk::sim
