// An NBD client on the daemon's own listener, from where the front-end hands its requests to the
// block layer. It now and then drops its connection, and sends what was in flight again.
#pragma once

#include <cstring>
#include <list>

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

  // It gives up unless the answer comes at once.
  std::shared_ptr<Attachment> attach() {
    const auto result = std::make_shared<std::shared_ptr<Attachment>>();
    server_.exports().attachments().attach("disk",
                                           {.peers = {Peer()}, .late_writer_name = "client"},
                                           [result](const std::shared_ptr<Attachment>& attachment,
                                                    const Denial&) { *result = attachment; });
    return std::move(*result);
  }

  void reconnect() {
    const auto attachment = attach();
    drop_connection();
    if (!attachment) return;
    const auto hear = [this](Attachment::News news, GatedDisk& view) {
      if (news == Attachment::News::withdrawn && &view == live_) drop_connection();
    };
    connections_.push_back(
        attachment->open(server_.worker(), {[] { return std::vector{Peer()}; }, hear}));
    live_ = connections_.back().get();
  }

  void drop_connection() {
    if (std::exchange(live_, nullptr) == nullptr) return;
    const auto dead = std::prev(connections_.end());
    if (holds_others_) (*dead)->hold_others();
    (*dead)->close([this, dead] { connections_.erase(dead); });
    busy_ = {};
  }

  void act() {
    world_.after(world_.up_to(world_.one_in(4) ? 100ms : 1ms), &server_.worker(), life_,
                 [this] { act(); });
    if (live_ == nullptr || world_.one_in(30)) reconnect();
    if (live_ == nullptr) return;
    const std::size_t block = world_.below(kUsedBlocks);
    if (std::exchange(busy_[block], true)) return;
    Write& write = writes_.emplace_back();
    const Stamp stamp{++ledger_.last_serial, static_cast<std::uint16_t>(block), number_};
    std::memcpy(write.contents.data(), &stamp, sizeof stamp);
    write.user = this;
    write.connection = live_;
    write.kind = IoKind::write;
    write.offset = block * kBlockSize;
    write.length = kBlockSize;
    write.data = write.contents.data();
    write.done = [](Io& io) { static_cast<Write&>(io).user->on_done(static_cast<Write&>(io)); };
    live_->submit(write);
  }

  void on_done(const Write& write) {
    if (write.connection == live_) busy_[write.offset / kBlockSize] = false;
    writes_.remove_if([&](const Write& other) { return &other == &write; });
  }

  World& world_;
  SimServer& server_;
  Ledger& ledger_;
  std::uint16_t number_;
  bool holds_others_;
  std::array<bool, kUsedBlocks> busy_{};
  std::list<Write> writes_;
  std::list<std::shared_ptr<GatedDisk>> connections_;
  GatedDisk* live_ = nullptr;  // The last of them, unless that has been dropped too.
  Life life_ = new_life();
};

}  // namespace farblk::sim
