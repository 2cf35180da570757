#include "client/remote/block_client.h"

namespace farblk {
namespace {

constexpr std::size_t kMaxListedExports = 100'000;  // So that a server cannot list for ever.

ClientOptions for_block_service(ClientOptions options) {
  options.service = kBlockService;
  return options;
}

}  // namespace

BlockClient::BlockClient(EventLoop& loop, ClientOptions options,
                         std::function<void(const PathEvent&)> on_path, std::size_t arena_size)
    : loop_(loop),
      outage_limit_(options.outage_limit),
      start_call_(loop, [this] { start_call(); }),
      client_(loop, for_block_service(std::move(options)), events(std::move(on_path))),
      reply_buffer_(client_.allocate(kExtensionReplySize)),
      arena_buffer_(client_.allocate(std::max(arena_size, kPageSize))),
      arena_(arena_buffer_.bytes()) {}

ClientEvents BlockClient::events(std::function<void(const PathEvent&)> on_path) {
  return {
      .connected = [this] { on_connected(); },
      .session_lost =
          [this] {
            has_session_ = false;
            tell_members(&Member::on_session_lost);
            fail_waiting_calls(ECONNRESET);
          },
      .outage_expired =
          [this] {
            outage_expired_ = true;
            fail_waiting_calls(ETIMEDOUT);
            tell_members(&Member::on_outage_expired);
          },
      .slot_available = [this] { share_slots(); },
      .message =
          [this](ConstBytes message) {
            const auto header = wire_load<rnbd::Header>(message);
            if (header && header->type == rnbd::kResizeNotice) tell_members(&Member::on_stale);
          },
      .path =
          [this, on_path = std::move(on_path)](const PathEvent& event) {
            using enum PathEvent::Kind;
            if (event.kind == connected) outage_expired_ = false;
            if ((event.kind == connected || event.kind == disconnected) && client_.is_connected()) {
              tell_members(&Member::on_stale);
            }
            if (on_path) on_path(event);  // Last, since it may destroy us.
          },
  };
}

void BlockClient::on_connected() {
  has_session_ = true;
  if (!client_.peer().is_farblk) {
    // A kernel server expects it first. The version in its answer changes nothing for us.
    call(wire_bytes(rnbd::SessionInfo()), sizeof(rnbd::SessionInfo), [](int, ConstBytes) {});
  }
  start_call_.schedule();
  tell_members(&Member::on_connected);
}

void BlockClient::tell_members(void (Member::*event)()) {
  // Through a second list, so that members may join and leave meanwhile.
  List<Member> untold;
  untold.splice(members_);
  while (!untold.empty()) {
    Member& member = untold.front();
    members_.push_back(member);
    (member.*event)();
  }
}

std::optional<Slot> BlockClient::take_slot() {
  if (out_of_slots_) return std::nullopt;
  const auto slot = client_.take_slot();
  out_of_slots_ = !slot;
  return slot;
}

void BlockClient::share_slots() {
  out_of_slots_ = false;
  start_call();
  if (!members_.empty()) members_.push_back(members_.front());  // Each is first in turn.
  tell_members(&Member::on_slot_available);
}

void BlockClient::call(ConstBytes message, std::size_t reply_size, Reply done) {
  calls_.push_back({{message.begin(), message.end()}, reply_size, std::move(done)});
  start_call_.schedule();
}

void BlockClient::start_call() {
  if (running_call_ || calls_.empty()) return;
  if (is_past_outage_limit()) {
    fail_waiting_calls(ETIMEDOUT);
    return;
  }
  const auto slot = take_slot();
  if (!slot) return;
  running_call_ = std::move(calls_.front());
  calls_.pop_front();
  const auto done = [this](int status) { finish_call(status); };
  const Bytes reply = reply_buffer_.bytes().first(running_call_->reply_size);
  const int error = reply.empty() ? client_.write(*slot, running_call_->message, {}, done)
                                  : client_.read(*slot, running_call_->message, reply, done);
  if (error != 0) finish_call(error);
}

void BlockClient::finish_call(int error) {
  const Call finished = std::move(*running_call_);
  running_call_.reset();
  start_call_.schedule();
  // A copy, since over RDMA the server can still write to the buffer.
  const std::string reply(
      text_of(reply_buffer_.bytes().first(error == 0 ? finished.reply_size : 0)));
  finished.done(error, bytes_of(reply));
}

void BlockClient::fail_waiting_calls(int error) {
  for (const Call& waiting : std::exchange(calls_, {})) waiting.done(error, {});
}

void BlockClient::list(ListDone done) {
  if (client_.peer().is_farblk) {
    list_from({}, std::move(done));
  } else {
    loop_.post([done = std::move(done)] { done(EOPNOTSUPP, {}); });
  }
}

void BlockClient::list_from(std::vector<ExportListing> found, ListDone done) {
  const rnbd::NumberMessage message{{rnbd::kList}, static_cast<std::uint32_t>(found.size())};
  call(wire_bytes(message), kExtensionReplySize,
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
