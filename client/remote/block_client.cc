#include "client/remote/block_client.h"

#include <algorithm>
#include <set>

namespace farblk {
namespace {

constexpr std::size_t kMaxListedExports = 100'000;  // So that a server cannot list for ever.
constexpr std::size_t kMostRunningCalls = 16;
constexpr std::chrono::seconds kLeastStayWithServer{1};

ClientOptions for_block_service(ClientOptions options) {
  options.service = kBlockService;
  return options;
}

bool is_rdma(const PathInfo& path) { return path.link != "tcp" && path.link != "tls"; }

}  // namespace

BlockClient::BlockClient(EventLoop& loop, ClientOptions options,
                         std::function<void(const PathEvent&)> on_path, std::size_t arena_size)
    : loop_(loop),
      outage_limit_(options.outage_limit),
      path_timeout_(options.path_timeout),
      start_calls_(loop, [this] { start_calls(); }),
      share_slots_(loop, [this] { share_slots(); }),
      client_(loop, for_block_service(std::move(options)), events(std::move(on_path))),
      reply_buffer_(client_.allocate(kMostRunningCalls * kExtensionReplySize)),
      replies_(reply_buffer_.bytes()),
      arena_(make_arena(std::max(arena_size, kPageSize))) {}

SessionArena BlockClient::make_arena(std::size_t size) {
  return {loop_, size != 0 ? client_.allocate(size) : Buffer(),
          [this] { return has_had_rdma_ || std::ranges::any_of(client_.paths(), is_rdma); }};
}

ClientEvents BlockClient::events(std::function<void(const PathEvent&)> on_path) {
  return {
      .connected = [this] { on_connected(); },
      .session_lost = [this] { on_session_lost(); },
      .slot_available = [this] { share_slots(); },
      .message =
          [this](ConstBytes message) {
            const auto header = wire_load<rnbd::Header>(message);
            if (header && header->type == rnbd::kResizeNotice) tell_members(&Member::on_news);
            if (const auto notice = wire_load<rnbd::NumberMessage>(message);
                notice && notice->header.type == rnbd::kThrottleNotice)
              tell_members([&](Member& member) { member.on_throttled(notice->number); });
          },
      .path =
          [this, on_path = std::move(on_path)](const PathEvent& event) {
            using enum PathEvent::Kind;
            if (is_rdma(event.path)) has_had_rdma_ = true;
            if (event.kind == disconnected) last_path_loss_ = loop_.now();
            if (event.kind == disconnected && event.path.stats.in_flight != 0)
              tell_members(&Member::on_requests_stranded);
            if (event.kind == connected || event.kind == disconnected)
              tell_members(&Member::on_news);
            if (on_path) on_path(event);  // Last, since it may destroy us.
          },
  };
}

void BlockClient::on_connected() {
  has_session_ = true;
  if (auto greeting = dialect().greeting()) call("", std::move(*greeting), [](int, ConstBytes) {});
  start_calls_.schedule();
  tell_members(&Member::on_connected);
}

void BlockClient::on_session_lost() {
  has_session_ = false;
  tell_members(&Member::on_session_lost);
  // They name devices of the old session. The transport fails those that are running.
  std::list<Call> waiting;
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto call = next++;
    if (!call->slot) waiting.splice(waiting.end(), calls_, call);
  }
  for (const Call& call : waiting) call.done(ECONNRESET, {});
}

void BlockClient::tell_members(const std::function<void(Member&)>& event) {
  // Through a second list, so that members may join and leave meanwhile.
  untold_.splice(members_);
  while (!untold_.empty()) {
    Member& member = untold_.front();
    members_.push_back(member);
    event(member);
  }
}

void BlockClient::try_another_server() {
  for (List<Member>* list : {&members_, &untold_}) {
    for (const Member& member : *list) {
      if (member.is_served()) return;
    }
  }
  if (loop_.has_passed(kLeastStayWithServer, last_change_of_server_) &&
      client_.try_another_server())
    last_change_of_server_ = loop_.now();
}

// Slots.

std::optional<Slot> BlockClient::take_slot(Member& member) {
  if (exceeds_share(member)) {
    out_of_shares_ = true;
    return std::nullopt;
  }
  const auto slot = take_any_slot();
  if (slot) ++member.slots_held_;
  return slot;
}

// Half of the slots are set aside for the members in equal parts. Otherwise one disk that hangs
// would soon hold them all.
bool BlockClient::exceeds_share(const Member& member) {
  std::uint32_t count = 0;
  for (List<Member>* list : {&members_, &untold_}) {
    for ([[maybe_unused]] const Member& other : *list) ++count;
  }
  if (count < 2) return false;
  const std::uint32_t depth = client_.limits().queue_depth;
  const std::uint32_t part = std::max(depth / 2 / count, 1U);
  if (member.slots_held_ < part) return false;
  std::uint32_t held = 0;
  std::uint32_t set_aside = 0;
  for (List<Member>* list : {&members_, &untold_}) {
    for (const Member& other : *list) {
      held += other.slots_held_;
      set_aside += part - std::min(part, other.slots_held_);
    }
  }
  return held + std::min(set_aside, depth / 2) >= depth;
}

void BlockClient::on_slot_freed(Member& member) {
  --member.slots_held_;
  if (std::exchange(out_of_shares_, false)) share_slots_.schedule();
}

std::optional<Slot> BlockClient::take_any_slot() {
  if (out_of_slots_) return std::nullopt;
  const auto slot = client_.take_slot();
  out_of_slots_ = !slot;
  return slot;
}

void BlockClient::share_slots() {
  out_of_slots_ = false;
  start_calls();
  if (!members_.empty()) members_.push_back(members_.front());  // Each is first in turn.
  tell_members(&Member::on_slot_available);
}

// Calls.

std::uint64_t BlockClient::call(const std::string& export_name, Question question, Reply done) {
  calls_.push_back({++calls_made_, export_name, std::move(question), std::move(done)});
  start_calls_.schedule();
  return calls_made_;
}

void BlockClient::expire_call(std::uint64_t number) {
  const auto call = std::ranges::find(calls_, number, &Call::number);
  if (call == calls_.end()) return;
  call->is_overdue = true;
  if (call->slot) client_.expire(*call->slot);
}

void BlockClient::start_calls() {
  std::set<std::string> busy;
  for (auto next = calls_.begin(); next != calls_.end() && !busy.contains("");) {
    const auto call = next++;
    if (busy.insert(call->export_name).second && !call->slot && !start_call(call)) return;
  }
}

// Returns whether the call is running.
bool BlockClient::start_call(CallRef call) {
  const Question& question = call->question;
  const Bytes buffer = replies_.allocate(kExtensionReplySize);
  if (buffer.empty()) return false;
  call->slot = take_any_slot();
  if (!call->slot) {
    replies_.release(buffer);
    return false;
  }
  call->reply_buffer = buffer;
  const Slot slot = *call->slot;
  const auto done = [this, call](int status) { finish_call(call, status); };
  const int error =
      question.reply_size == 0
          ? client_.write(slot, question.message, {}, done)
          : client_.read(slot, question.message, buffer.first(question.reply_size), done);
  if (error != 0) {
    finish_call(call, error);
  } else if (call->is_overdue) {
    client_.expire(slot);
  }
  return error == 0;
}

void BlockClient::finish_call(CallRef call, int error) {
  // A copy, since over RDMA the server can still write to the buffer.
  const std::string reply(
      text_of(call->reply_buffer.first(error == 0 ? call->question.reply_size : 0)));
  const Reply done = std::move(call->done);
  replies_.release(call->reply_buffer);
  calls_.erase(call);
  start_calls_.schedule();
  done(error, bytes_of(reply));
}

void BlockClient::list_from(std::vector<ExportListing> found, ListDone done) {
  auto question = dialect().list(static_cast<std::uint32_t>(found.size()));
  if (!question) return loop_.post([done = std::move(done)] { done(EOPNOTSUPP, {}); });
  call("", std::move(*question),
       [this, found = std::move(found), done = std::move(done)](int error,
                                                                ConstBytes reply) mutable {
         const auto page = decode_listing_page(reply);
         if (!page || found.size() > kMaxListedExports) {
           done(error != 0 ? error : EPROTO, {});
         } else if (page->empty()) {
           done(0, std::move(found));
         } else {
           found.insert(found.end(), page->begin(), page->end());
           list_from(std::move(found), std::move(done));
         }
       });
}

}  // namespace farblk
