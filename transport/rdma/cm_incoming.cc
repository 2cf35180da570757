#include "transport/rdma/cm_incoming.h"

namespace farblk::rdma {
namespace {

// Keeps a refused path up until the client, having read why, hangs up.
class Farewell final : private Endpoint::Handler {
 public:
  Farewell(SystemLoop& loop, Path::Pointer path, const Refusal& refusal)
      : endpoint_(loop, std::move(path), {}, *this) {
    endpoint_.send_message(rtrs::message(rtrs::MessageType::refusal, encode_refusal(refusal)));
  }

 private:
  void on_failed(const Error& /*error*/) override {}

  Endpoint endpoint_;
};

void refuse_path(EventLoop& loop, Path::Pointer path, const Refusal& refusal, bool is_farblk) {
  constexpr std::chrono::seconds kLongestFarewell{2};
  if (!is_farblk) return;  // At this point, RTRS can only hang up.
  auto farewell = std::make_shared<Farewell>(SystemLoop::of(loop), std::move(path), refusal);
  loop.after(kLongestFarewell, [farewell] {});
}

class CmIncoming final : public Incoming {
 public:
  CmIncoming(Path::Pointer path, Hello hello, LinkInfo info, MemoryBudget budget,
             bool client_invalidates)
      : path_(std::move(path)),
        hello_(std::move(hello)),
        info_(std::move(info)),
        budget_(std::move(budget)),
        client_invalidates_(client_invalidates) {}

  const Hello& hello() const override { return hello_; }
  const LinkInfo& info() const override { return info_; }

  std::unique_ptr<ServerLink> accept(EventLoop& loop, const Welcome& welcome,
                                     ServerLinkEvents& events) override {
    const SlotPlan plan(welcome, is_farblk(), budget_);
    const auto refuse = [&loop, plan](Path::Pointer path, const Refusal& refusal) {
      refuse_path(loop, std::move(path), refusal, plan.is_for_farblk);
    };
    auto link = std::make_unique<RdmaServerLink>(SystemLoop::of(loop), std::move(path_), info_,
                                                 plan, refuse, events, Chore::build);
    if (client_invalidates_) link->leave_invalidation_to_client();
    link->endpoint().build([plan](Path& path) { return plan.open_slots(path); },
                           [&self = *link, plan, welcome](const BufferDescriptor& slots) {
                             self.adopt_slots();
                             self.endpoint().send_ahead_of_messages(rtrs::info_response(
                                 slots, plan.is_for_farblk ? &welcome : nullptr));
                           });
    return link;
  }

  void reject(EventLoop& loop, const Refusal& refusal) override {
    refuse_path(loop, std::move(path_), refusal, is_farblk());
  }

 private:
  bool is_farblk() const { return hello_.version > 0; }

  Path::Pointer path_;
  Hello hello_;
  LinkInfo info_;
  MemoryBudget budget_;
  bool client_invalidates_;
};

}  // namespace

std::unique_ptr<Incoming> make_cm_incoming(Path::Pointer path, Hello hello, LinkInfo info,
                                           MemoryBudget budget, bool client_invalidates) {
  return std::make_unique<CmIncoming>(std::move(path), std::move(hello), std::move(info),
                                      std::move(budget), client_invalidates);
}

}  // namespace farblk::rdma
