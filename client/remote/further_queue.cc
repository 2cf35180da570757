#include "client/remote/further_queue.h"

namespace farblk {

FurtherQueue::FurtherQueue(BlockClient& client, FirstQueue& first, std::size_t index)
    : client_(client),
      first_(first),
      detour_(client.loop(), first),
      io_(client, *this, first.account(), index,
          {.device_closed = [this] { report_trouble(); },
           .outage_expired = [] {},
           .diverted = [this](Io& io, TimePoint deadline) { detour_.submit(io, deadline); }}),
      ask_again_(client.loop(), [this] { ask_to_join(); }) {
  client_.join(*this);
  on_round(first.round(), first.geometry());
  const auto tell_of_round =
      lifeline_.guard_on(client.loop(), std::bind_front(&FurtherQueue::on_round, this));
  first.watch_rounds(
      lifeline_.guard([&first, tell_of_round] { tell_of_round(first.round(), first.geometry()); }));
}

Geometry FurtherQueue::geometry() const {
  Geometry geometry = geometry_;
  geometry.size = first_.account().disk_size();
  return geometry;
}

void FurtherQueue::submit(Io& io) {
  requests_.count();
  const bool can_send =
      is_joined_ && client_.session().is_connected() && !io_.is_past_outage_limit();
  can_send ? io_.submit(io) : detour_.submit(io, TimePoint::max());
}

void FurtherQueue::on_news() {
  if (!client_.session().is_connected()) io_.divert_unstarted();
  io_.check_for_outage();
}

void FurtherQueue::on_round(FirstQueue::Round round, const Geometry& geometry) {
  geometry_ = geometry;
  leave();
  round_ = round;
  ask_to_join();
}

void FurtherQueue::ask_to_join() {
  if (round_.number == 0 || is_joined_ || is_asking_ || !client_.has_session()) return;
  const ServerDialect& dialect = client_.dialect();
  auto question = dialect.join(round_.group);
  if (!question) return;
  is_asking_ = true;
  client_.call(
      "join", std::move(*question),
      lifeline_.guard([this, &dialect, asked_in = round_.number](int error, ConstBytes bytes) {
        is_asking_ = false;
        if (asked_in != round_.number) return ask_to_join();
        on_join_answer(dialect.read_open_answer({}, error, bytes));
      }));
}

void FurtherQueue::on_join_answer(const OpenAnswer& answer) {
  if (answer.reply.error == ENOTCONN) client_.try_another_server();  // The first queue's, we hope.
  if (!answer.device || geometry_.block_size > client_.session().limits().max_io_size)
    return ask_again_.start(std::chrono::seconds(1));
  is_joined_ = true;
  io_.start(*answer.device, round_.number);
}

void FurtherQueue::leave() {
  round_ = {};
  is_joined_ = false;
  io_.divert();
}

// The round ends before a request is diverted, since a write of ours may still be on its way.
void FurtherQueue::report_trouble() {
  if (!is_joined_) return;
  first_.account().end_round(round_.number);
  first_.loop().post(
      lifeline_.guard([&first = first_, round = round_.number] { first.on_trouble(round); }));
  leave();
}

}  // namespace farblk
