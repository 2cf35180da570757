#include "client/remote/server_dialect.h"

#include <fmt/format.h>

#include <algorithm>

namespace farblk {
namespace {

template <class Message>
Question question(const Message& message, std::size_t reply_size = 0) {
  const ConstBytes bytes = wire_bytes(message);
  return {{bytes.begin(), bytes.end()}, reply_size};
}

OpenReply refused_open(int error, std::string reason = {}) {
  return {.error = static_cast<std::uint16_t>(error), .reason = std::move(reason)};
}

class FarblkServer final : public ServerDialect {
  std::optional<Question> greeting() const override { return std::nullopt; }
  Question open(const OpenRequest& request) const override {
    return {encode(request), kExtensionReplySize};
  }

  OpenAnswer read_open_answer(const OpenRequest& /*request*/, int error,
                              ConstBytes bytes) const override {
    if (error != 0) return {refused_open(error)};
    OpenAnswer answer{decode<OpenReply>(bytes).value_or(refused_open(EPROTO))};
    if (answer.reply.error != 0) return answer;
    answer.device = RemoteDevice{.dialect = this,
                                 .id = answer.reply.device,
                                 .writes_are_durable = answer.reply.writes_are_durable};
    return answer;
  }

  Question close(std::uint32_t device, bool keep_claim) const override {
    return question(
        rnbd::NumberMessage{{keep_claim ? rnbd::kCloseKeepingClaim : rnbd::kClose}, device});
  }
  std::optional<Question> join(const Uuid& group) const override {
    return Question{encode(JoinRequest{.group = group}), kExtensionReplySize};
  }
  std::optional<Question> query_size(std::uint32_t device) const override {
    return question(rnbd::NumberMessage{{rnbd::kQuerySize}, device}, sizeof(std::uint64_t));
  }
  std::optional<Question> list(std::uint32_t first) const override {
    return question(rnbd::NumberMessage{{rnbd::kList}, first}, kExtensionReplySize);
  }

  std::optional<int> result_without_server(const Io& /*io*/,
                                           const RemoteDevice& /*device*/) const override {
    return std::nullopt;
  }
  bool needs_zeroes_as_data() const override { return false; }
};

class KernelServer final : public ServerDialect {
  // The version in its answer changes nothing for us.
  std::optional<Question> greeting() const override {
    return question(rnbd::SessionInfo(), sizeof(rnbd::SessionInfo));
  }

  Question open(const OpenRequest& request) const override {
    rnbd::Open message{.mode = request.mode};
    std::ranges::copy(request.name, message.name.begin());
    return question(message, sizeof(rnbd::OpenReply));
  }

  OpenAnswer read_open_answer(const OpenRequest& request, int error,
                              ConstBytes bytes) const override {
    if (error == EPERM) return {refused_open(EBUSY, "it is held by another writer")};
    if (error != 0) return {refused_open(error)};
    const rnbd::OpenReply kernel = wire_load<rnbd::OpenReply>(bytes).value_or(rnbd::OpenReply());
    const std::uint32_t block_size =
        std::max<std::uint32_t>(kernel.logical_block_size, rnbd::kSectorSize);
    const std::uint64_t max_trim = std::min<std::uint64_t>(
        std::uint64_t{kernel.max_discard_sectors} * rnbd::kSectorSize, kMaxRange);
    const std::uint64_t sectors =
        std::min<std::uint64_t>(kernel.sectors, UINT64_MAX / rnbd::kSectorSize);
    OpenAnswer answer;
    answer.device = RemoteDevice{this, kernel.device,
                                 static_cast<std::uint32_t>(max_trim / block_size * block_size)};
    answer.reply.geometry = {.size = sectors * rnbd::kSectorSize,
                             .block_size = block_size,
                             .preferred_block_size = std::max<std::uint32_t>(block_size, kPageSize),
                             .read_only = request.mode == AccessMode::read_only};
    if (!request.resumes) return answer;
    const bool has_cache = (kernel.cache_policy & rnbd::kCacheIsVolatile) != 0;
    std::string why = why_not_resumable(request.expected, answer.reply.geometry.size, has_cache);
    if (!why.empty()) answer.reply = refused_open(ESTALE, std::move(why));
    return answer;
  }

  // farblkd checks the evidence for us. A kernel checks nothing, and tells little but the size.
  static std::string why_not_resumable(const Expectation& expected, std::uint64_t size,
                                       bool has_cache) {
    if (!expected.disk_id.empty()) return "a kernel server has taken the place of farblkd";
    if (size < expected.size)
      return fmt::format("it has shrunk from {} to {} bytes", expected.size, size);
    if (expected.has_unflushed_writes && has_cache) {
      return "a kernel server cannot show that it still has the writes that were not flushed";
    }
    return {};
  }

  Question close(std::uint32_t device, bool /*keep_claim*/) const override {
    return question(rnbd::NumberMessage{{rnbd::kClose}, device});
  }
  std::optional<Question> join(const Uuid& /*group*/) const override { return std::nullopt; }
  std::optional<Question> query_size(std::uint32_t /*device*/) const override {
    return std::nullopt;
  }
  std::optional<Question> list(std::uint32_t /*first*/) const override { return std::nullopt; }

  std::optional<int> result_without_server(const Io& io,
                                           const RemoteDevice& device) const override {
    if (io.kind == IoKind::zero && io.fast_only) return ENOTSUP;
    const bool is_optional = io.kind == IoKind::prefetch || io.kind == IoKind::extents ||
                             (io.kind == IoKind::trim && device.max_trim == 0);
    return is_optional ? std::optional(0) : std::nullopt;
  }
  // Some kernels report success for WRITE_ZEROES and do nothing, or run it as a read.
  bool needs_zeroes_as_data() const override { return true; }
};

}  // namespace

const ServerDialect& ServerDialect::of(const Peer& server) {
  static const FarblkServer farblk_server;
  static const KernelServer kernel_server;
  if (server.is_farblk) return farblk_server;
  return kernel_server;
}

}  // namespace farblk
