#include "transport/rdma/cm_incoming.h"

namespace farblk::rdma {
namespace {

// Keeps a refused path up until the client, having read why, hangs up.
class Farewell final : private Endpoint::Handler {
 public:
  Farewell(UringLoop& loop, Path::Pointer path, const Refusal& refusal)
      : endpoint_(loop, std::move(path), {}, *this) {
    endpoint_.send_message(rtrs::message(rtrs::MessageType::refusal, encode_refusal(refusal)));
  }

 private:
  void on_failed(const Error& /*error*/) override {}

  Endpoint endpoint_;
};

class CmIncoming final : public Incoming {
 public:
  CmIncoming(Path::Pointer path, Hello hello, LinkInfo info, MemoryBudget budget)
      : path_(std::move(path)),
        hello_(std::move(hello)),
        info_(std::move(info)),
        budget_(std::move(budget)) {}

  const Hello& hello() const override { return hello_; }
  const LinkInfo& info() const override { return info_; }

  std::unique_ptr<ServerLink> accept(EventLoop& loop, const Welcome& welcome,
                                     ServerLinkEvents& events) override {
    auto link = std::make_unique<RdmaServerLink>(UringLoop::of(loop), std::move(path_), info_,
                                                 welcome, is_farblk(), events);
    try {
      const BufferDescriptor slots = link->open_slots(budget_);
      link->endpoint().send_message(rtrs::info_response(slots, is_farblk() ? &welcome : nullptr));
    } catch (const Error& error) {
      path_ = link->endpoint().release();
      reject(loop, {RefusalCode::out_of_resources, "on the server", error.what()});
      link->endpoint().fail_later(error);
    }
    return link;
  }

  void reject(EventLoop& loop, const Refusal& refusal) override {
    constexpr std::chrono::seconds kLongestFarewell{2};
    Path::Pointer path = std::move(path_);
    if (!is_farblk()) return;  // At this point, RTRS can only hang up.
    auto farewell = std::make_shared<Farewell>(UringLoop::of(loop), std::move(path), refusal);
    loop.after(kLongestFarewell, [farewell] {});
  }

 private:
  bool is_farblk() const { return hello_.version > 0; }

  Path::Pointer path_;
  Hello hello_;
  LinkInfo info_;
  MemoryBudget budget_;
};

}  // namespace

std::unique_ptr<Incoming> make_cm_incoming(Path::Pointer path, Hello hello, LinkInfo info,
                                           MemoryBudget budget) {
  return std::make_unique<CmIncoming>(std::move(path), std::move(hello), std::move(info),
                                      std::move(budget));
}

}  // namespace farblk::rdma
