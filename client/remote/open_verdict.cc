#include "client/remote/open_verdict.h"

#include <fmt/format.h>

#include "core/text.h"

namespace farblk {
namespace {

std::string_view fix_for_first_open(int error) {
  if (error == ENOENT) return "'farblk list' shows a farblk server's exports";
  if (error == EBUSY) return "unmap it there first, or map it with --read-only or --migration";
  return {};
}

// Another disk or another writer; or an answer so wrong that it cannot be about our disk.
bool is_evidence_of_danger(int open_error) {
  return open_error == ESTALE || open_error == EBUSY || open_error == EPROTO;
}

OpenVerdict judge_refusal(int code, const std::string& why, const OpenSituation& situation) {
  const std::string action = action_on(situation.export_name, situation.evidence);
  const bool was_open = situation.evidence.opened;
  if (situation.is_override || (was_open && is_evidence_of_danger(code)))
    return {RemoteEvent::danger, blocking_error(code, action, why)};
  const bool may_pass = code == ENOMEDIUM || (code == EAGAIN && situation.has_patience);
  if (was_open || !situation.is_connected || may_pass)
    return {RemoteEvent::put_off, Error(code, action, why)};
  return {RemoteEvent::turned_down, Error(code, action, why, fix_for_first_open(code))};
}

}  // namespace

std::optional<OpenVerdict> objection_to(const OpenReply& reply, const OpenSituation& situation) {
  if (reply.error != 0) return judge_refusal(reply.error, printable(reply.reason), situation);
  const Geometry& offered = reply.geometry;
  if (!is_plausible(offered) || offered.block_size > situation.max_io_size)
    return judge_refusal(EPROTO, "the server describes it with impossible sizes", situation);

  // Its users keep the sector size that they were told, so not even the operator can accept this.
  const Evidence& evidence = situation.evidence;
  const std::uint32_t told = std::max(evidence.block_size, situation.smallest_request);
  if (!evidence.opened || offered.block_size <= told) return std::nullopt;
  return OpenVerdict{
      RemoteEvent::danger,
      Error(
          ESTALE, action_on(situation.export_name, evidence),
          fmt::format("its sectors have grown from {} to {} bytes, so smaller requests would fail",
                      told, offered.block_size),
          "export it as before, or with sector-size=, and run 'farblk resume'; or unmap it and "
          "map it again")};
}

std::string action_on(const std::string& export_name, const Evidence& evidence) {
  return fmt::format("cannot {} export '{}'", evidence.opened ? "go on with" : "open",
                     printable(export_name));
}

Error blocking_error(int code, const std::string& action, std::string_view why) {
  return {code, action, why,
          "its I/O fails until you have checked the disk and run 'farblk resume'"};
}

}  // namespace farblk
