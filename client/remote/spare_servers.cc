#include "client/remote/spare_servers.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPatienceAtStart = 1s;
constexpr Duration kPatienceOfInquiry = 5s;
constexpr Duration kPauseAfterBadAnswer = 5s;

}  // namespace

// Opens the export for reading, which disturbs nobody.
class SpareServers::Inquiry final : BlockClient::Member {
 public:
  using Answer = std::function<void(const OpenReply&)>;

  Inquiry(EventLoop& loop, ClientOptions session, std::string export_name, Answer answer)
      : request_{.mode = AccessMode::read_only, .name = std::move(export_name)},
        answer_(std::move(answer)),
        give_up_(loop, [this] { finish({.error = ETIMEDOUT, .reason = "it does not answer"}); }),
        client_(loop, std::move(session), nullptr, 0) {
    client_.join(*this);
    give_up_.start(kPatienceOfInquiry);
  }

 private:
  void on_connected() override {
    const ServerDialect& dialect = client_.dialect();
    client_.call(request_.name, dialect.open(request_),
                 [this, &dialect](int error, ConstBytes bytes) {
                   finish(dialect.read_open_answer(request_, error, bytes).reply);
                 });
  }
  void finish(const OpenReply& reply) {
    if (const Answer answer = std::exchange(answer_, nullptr)) answer(reply);
  }
  void on_session_lost() override {}
  void on_slot_available() override {}
  void on_requests_stranded() override {}
  void on_news() override {}

  OpenRequest request_;
  Answer answer_;
  Timer give_up_;
  BlockClient client_;
};

SpareServers::SpareServers(Uplink& uplink, const FirstQueue& disk, std::string export_name,
                           ClientOptions session, std::function<void()> changed)
    : uplink_(uplink),
      disk_(disk),
      loop_(disk.loop()),
      export_name_(std::move(export_name)),
      session_(std::move(session)),
      changed_(std::move(changed)),
      review_again_(loop_, changed_) {
  session_.owner = {};
  session_.peer_log_level = LogLevel::debug;
}

// Other mappings may go on with the session.
SpareServers::~SpareServers() {
  for (const auto& [path, spare] : spares_) {
    if (spare.mismatch) uplink_.admit_path(path);
  }
}

void SpareServers::review() {
  std::erase_if(spares_, [this](const auto& entry) {
    const auto& [path, spare] = entry;
    return spare.mismatch ? !uplink_.refusal_of(path) : !uplink_.is_spare(path);
  });
  if (!disk_.has_geometry() || disk_.evidence().disk_id.empty()) return;
  if (!first_open_) {
    first_open_ = loop_.now();
    review_again_.start(kPatienceAtStart);
  }
  for (const PathInfo& path : uplink_.session().paths()) {
    if (uplink_.is_spare(path.id)) spares_[path.id].uri = path.uri;
  }
  for (auto& [path, spare] : spares_) {
    if (spare.inquiry || (spare.answered_at && !spare.mismatch && spare.doubt.empty())) continue;
    if (!spare.answered_at || loop_.now() >= *spare.answered_at + kPauseAfterBadAnswer) {
      inquire(path, spare);
    } else if (!review_again_.is_running()) {
      review_again_.start(kPauseAfterBadAnswer);
    }
  }
}

void SpareServers::inquire(std::uint32_t path, Spare& spare) {
  ClientOptions session = session_;
  session.paths = {spare.uri};
  session.tls = uplink_.tls();
  session.session_name = default_session_name("check", loop_.random_uuid());
  try {
    spare.inquiry =
        std::make_shared<Inquiry>(loop_, session, export_name_,
                                  [this, path](const OpenReply& reply) { on_answer(path, reply); });
  } catch (const Error& error) {
    spare.answered_at = loop_.now();
    spare.doubt = error.what();
  }
}

void SpareServers::on_answer(std::uint32_t path, const OpenReply& reply) {
  Spare& spare = spares_.at(path);
  loop_.dispose(std::move(spare.inquiry));
  spare.answered_at = loop_.now();
  spare.doubt.clear();
  changed_();
  const std::string& ours = disk_.evidence().disk_id;
  if (reply.error != 0) {
    spare.doubt = fmt::format("the server at {} could not take over: {}", spare.uri,
                              reply.reason.empty() ? errno_text(reply.error) : reply.reason);
  } else if (reply.disk_id == ours) {
    if (std::exchange(spare.mismatch, std::nullopt)) uplink_.admit_path(path);
  } else if (!spare.mismatch && uplink_.is_spare(path)) {
    spare.mismatch.emplace(
        ESTALE, "cannot use the path " + printable(spare.uri),
        printable(fmt::format("it leads to another server, where '{}' is another disk ({}, not {})",
                              export_name_, reply.disk_id, ours)),
        "list only servers that offer the same disk, such as the gateways of one Ceph image");
    uplink_.refuse_path(path, *spare.mismatch);
  }
}

bool SpareServers::is_settled() const {
  if (!first_open_) return true;
  const bool is_late = loop_.now() >= *first_open_ + kPatienceAtStart;
  return std::ranges::all_of(uplink_.session().paths(), [&](const PathInfo& path) {
    const auto spare = spares_.find(path.id);
    if (spare != spares_.end()) return spare->second.answered_at.has_value();
    return is_late || path.connected || uplink_.has_failed(path.id);
  });
}

std::optional<Error> SpareServers::mismatch() const {
  for (const auto& [path, spare] : spares_) {
    if (spare.mismatch) return spare.mismatch;
  }
  return std::nullopt;
}

std::string SpareServers::doubt() const {
  for (const auto& [path, spare] : spares_) {
    if (!spare.doubt.empty()) return printable(spare.doubt);
  }
  return "";
}

}  // namespace farblk
