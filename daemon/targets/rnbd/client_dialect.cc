#include "daemon/targets/rnbd/client_dialect.h"

#include <algorithm>

#include "core/log.h"
#include "daemon/targets/rnbd/rnbd_translation.h"
#include "daemon/volume/kernel_claimant.h"

namespace farblk {
namespace {

Intent intent_for(const OpenRequest& request, Intent::Use of_writer) {
  return {.use = request.mode == AccessMode::read_only ? Intent::Use::read : of_writer,
          .waits_for_room = request.waits_for_room,
          .claimant = {.owner = request.owner, .run = request.run},
          .is_migration = request.mode == AccessMode::migration,
          .resumes = request.resumes,
          .can_replay = request.can_replay,
          .expected = request.expected};
}

class FarblkClient final : public ClientDialect {
  std::optional<OpenAttempt> read_open(const Session& /*session*/, Request request) const override {
    auto wanted = decode<OpenRequest>(request.header());
    if (!wanted || request.data().size() != kExtensionReplySize) return std::nullopt;
    Intent intent = intent_for(*wanted, Intent::Use::write_if_allowed);
    intent.can_reopen = true;
    return OpenAttempt{std::move(*wanted), std::move(intent)};
  }

  void answer_open(const Session& /*session*/, Request request, const std::string& /*name*/,
                   const OpenReply& reply) const override {
    answer_with(request, encode(reply));
  }
};

class KernelClient final : public ClientDialect {
  std::optional<OpenAttempt> read_open(const Session& session, Request request) const override {
    const auto message = wire_load<rnbd::Open>(request.header());
    const auto name = message ? rnbd::name_of(*message) : std::nullopt;
    if (!name || request.data().size() < sizeof(rnbd::OpenReply)) return std::nullopt;
    OpenAttempt attempt;
    attempt.request.mode = message->mode;
    // The kernel's users name a device by its path.
    attempt.request.name = name->substr(std::min(name->find_first_not_of('/'), name->size()));
    attempt.request.owner = kernel_owner(session.name(), *name);
    // RNBD's reply has no way to say that the disk is read-only.
    attempt.intent = intent_for(attempt.request, Intent::Use::write);
    attempt.intent.claimant.kernel_mapping = kernel_mapping(session.id(), attempt.request.name);
    return attempt;
  }

  void answer_open(const Session& session, Request request, const std::string& name,
                   const OpenReply& reply) const override {
    if (reply.error != 0) {
      resp_rdma(request, reply.error == EBUSY ? EPERM : reply.error);  // As rnbd_server says it.
      return;
    }
    if (const std::uint64_t rest = reply.geometry.size % rnbd::kSectorSize; rest != 0) {
      log::warning(
          "session {}: the size of export {} is not a multiple of 512, so a kernel client "
          "does not see its last {} bytes",
          session.name(), name, rest);
    }
    answer_with(request, wire_bytes(kernel_open_reply(reply, session.limits())));
  }
};

}  // namespace

const ClientDialect* ClientDialect::of_open(std::uint32_t message_type) {
  static const FarblkClient farblk_client;
  static const KernelClient kernel_client;
  if (message_type == rnbd::kOpenWithEvidence) return &farblk_client;
  return message_type == rnbd::kOpen ? &kernel_client : nullptr;
}

void answer_with(Request request, ConstBytes reply) {
  const Bytes room = request.data();
  if (reply.size() > room.size()) {
    resp_rdma(request, EINVAL);
    return;
  }
  std::ranges::fill(std::ranges::copy(reply, room.begin()).out, room.end(), std::byte{0});
  resp_rdma(request, 0);
}

}  // namespace farblk
