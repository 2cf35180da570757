#include "client/remote/evidence.h"

#include "core/text.h"
#include "protocol/block_extensions.h"

namespace farblk {

StateRecord Evidence::to_record() const {
  StateRecord record;
  record.set("owner", to_hex(owner));
  record.set("run", run);
  record.set("opened", opened ? 1 : 0);
  record.set("disk", disk_id);
  record.set("size", size);
  record.set("block-size", block_size);
  record.set("writable", writable ? 1 : 0);
  record.set("cache-epoch", to_hex(cache_epoch));
  record.set("generation", generation);
  record.set("clean", clean ? 1 : 0);
  if (owed_flush_error != 0) record.set("flush-error", owed_flush_error);
  if (has_gateways) record.set("gateways", 1);
  return record;
}

Evidence Evidence::from_record(const StateRecord& record) {
  const std::uint64_t flush_error = record.has("flush-error") ? record.number("flush-error") : 0;
  if (flush_error > kMaxStatus) record.reject("its error number is out of range");
  const Evidence evidence{.owner = record.uuid("owner"),
                          .run = record.number("run"),
                          .opened = record.number("opened") != 0,
                          .disk_id = record.text("disk"),
                          .size = record.number("size"),
                          .block_size = static_cast<std::uint32_t>(record.number("block-size")),
                          .writable = record.number("writable") != 0,
                          .cache_epoch = record.uuid("cache-epoch"),
                          .generation = record.number("generation"),
                          .clean = record.number("clean") != 0,
                          .owed_flush_error = static_cast<int>(flush_error),
                          .has_gateways = record.has("gateways")};
  if (!is_plausible({.size = evidence.size, .block_size = evidence.block_size})) {
    record.reject("no disk has that size or block size");
  }
  return evidence;
}

Evidence Evidence::for_new_run(const std::optional<StateRecord>& stored, const Uuid& new_owner) {
  Evidence evidence = stored ? from_record(*stored) : Evidence{.owner = new_owner};
  ++evidence.run;
  return evidence;
}

}  // namespace farblk
