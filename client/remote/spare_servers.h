// A mapping's paths may lead to several servers, of which its session uses one at a time. This asks
// each of the others which disk it has under the export's name. A path to another disk is kept
// down, since a failover to it would only block the mapping.
#pragma once

#include "client/remote/first_queue.h"
#include "client/remote/uplink.h"

namespace farblk {

class SpareServers {
 public:
  // `session` is a pattern for the short sessions in which it asks.
  SpareServers(Uplink& uplink, const FirstQueue& disk, std::string export_name,
               ClientOptions session, std::function<void()> changed);
  ~SpareServers();

  void review();  // After the paths or the disk's state have changed.
  // Whether each path is known to be up, down, a spare or a stranger, or has had its time.
  bool is_settled() const;
  std::optional<Error> mismatch() const;
  std::string doubt() const;  // Why a spare server could not take over just now, or empty.

 private:
  class Inquiry;
  struct Spare {
    std::string uri;
    std::shared_ptr<Inquiry> inquiry;  // While one is under way.
    std::optional<TimePoint> answered_at;
    std::string doubt;
    std::optional<Error> mismatch;
  };

  void inquire(std::uint32_t path, Spare& spare);
  void on_answer(std::uint32_t path, const OpenReply& reply);

  Uplink& uplink_;
  const FirstQueue& disk_;
  EventLoop& loop_;
  std::string export_name_;
  ClientOptions session_;
  std::function<void()> changed_;
  std::map<std::uint32_t, Spare> spares_;
  std::optional<TimePoint> first_open_;
  Timer review_again_;
};

}  // namespace farblk
