// What a ClaimBook knows, and its part of the volume's record.
#pragma once

#include "core/loop/event_loop.h"
#include "core/process/state_file.h"
#include "daemon/volume/host_book.h"

namespace farblk {

struct Claimant {
  Uuid owner{};
  std::uint64_t run = 0;  // Counts the owner's restarts. An earlier run is refused for good.
  std::string hostname, address, session;
  // Not 0 for a kernel client. It cannot say that it resumes, so we recognise its mapping instead.
  std::uint64_t kernel_mapping = 0;
};

struct ClaimAccounts {
  struct Writer {
    bool holds_at(TimePoint now) const { return ticket != 0 || now < held_until; }

    Claimant claimant;
    std::uint64_t generation = 0;
    // The book's last generation when a partner had left it alone with all flushed.
    std::uint64_t alone_at = 0;
    bool is_flushed = false;  // So the loss of the cache costs it nothing.
    bool is_durable = false;  // It has had nothing to flush since it was last granted the disk.
    bool has_lost_writes = false;
    bool has_given_up = false;
    bool is_replaying = false;
    bool owes_flush = false;  // Since it had a partner.
    bool can_reopen = false, is_reopening = false;
    bool shared = false;
    bool transient = false;
    bool revoked = false;      // By an operator. It leaves the book once its writes have ended.
    std::uint64_t ticket = 0;  // Not zero while attached.
    TimePoint held_until;
    std::function<void()> evict, withdraw;
  };

  // Those that held the disk do so until `end_of_grace`. Throws if the record is damaged.
  static ClaimAccounts from(const StateRecord& record, TimePoint end_of_grace);
  void store_in(StateRecord& record, TimePoint now) const;
  // For the other gateways of a disk, which must know of transient writers too.
  void list_attached_in(StateRecord& record) const;
  static bool lists_others_as_attached(const StateRecord& record, const Uuid& owner);

  std::uint64_t last_generation = 0;
  std::vector<Writer> writers;  // Those that hold the disk, or may resume.
  // Writers that share have one generation together. It ends when the disk gets an exclusive writer
  // or its claims are released.
  std::optional<std::uint64_t> shared_generation = 0;
  bool may_have_sharers_away = false;  // They leave no account of their own.
  std::uint64_t rollbacks = 0;         // That have begun. Readers resume by it.
  // The disk id of a snapshot, from before the first byte is rolled back to it until the last is.
  std::string rolling_back_to;
  std::vector<std::uint64_t> dismissed;  // Kernel mappings that may not return, oldest first.
  HostBook hosts;
};

}  // namespace farblk
