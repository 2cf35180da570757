// One client's requests, from the socket to the disk and back.
#pragma once

#include "block/connection_buffers.h"
#include "block/gate.h"
#include "core/net/stream.h"
#include "core/pool.h"
#include "nbd/wire.h"

namespace farblk::nbd {

class Transmission final : private Stream::Handler {
 public:
  static constexpr std::size_t kMaxRequests = 1024;  // In progress. Further ones wait unread.
  static constexpr std::size_t kBudget = 16 << 20;   // For their buffers.
  static constexpr std::chrono::seconds kParkingLimit{4};

  struct Setup {
    std::string label;  // For the log.
    Connection connection;
    Features features;
    bool read_only = false;
    const Gate* gate = nullptr;
    std::shared_ptr<MemoryPool> pool;
    std::shared_ptr<GatedDisk> disk;
    bool can_be_fenced = false;  // See Offer.
    // The answer to park(). It has no socket if the connection cannot go on.
    std::function<void(Connection)> parked;
    // The socket is closed and the disk idle. It must not destroy the transmission at once.
    std::function<void()> ended;
  };
  Transmission(SystemLoop& loop, Setup setup);

  // Writes wait for this, which says that older connections were checked for a hang-up.
  void admit_writes();
  // Polling socket() for POLLRDHUP has found something.
  void on_hang_up() override;
  // Finishes and answers the requests that have arrived, then closes.
  void shut_down();
  // Takes no more requests, and within kParkingLimit gives the connection away. All requests that
  // have no answer by then go along, as if they had not been read.
  void park();
  // Closes now, and forgets the requests that the disk does not have yet.
  void drop();

  int socket() const { return stream_.socket(); }
  const Gate* gate() const { return setup_.gate; }

 private:
  enum class Phase : std::uint8_t {
    serving,
    // The client sends no more, and we are reading the rest. If that ends in a request to
    // disconnect, it is served. Otherwise the client is dead, and may be resending it elsewhere.
    hung_up,
    finishing,  // Takes no more requests.
    parking,    // The same, but they are left for a successor.
    closed,
    ended,
  };

  struct Request : Io {
    Transmission* owner = nullptr;
    RequestHeader header;
    std::uint64_t number = 0;  // In the order of arrival. 0 once it has its answer.
    Bytes buffer;
    MappedBytes in_file;
    std::uint64_t lent_until = 0;  // The stream's sent_bytes() that ends the loan of `buffer`.
  };

  void on_input() override;
  void on_sent() override;
  void on_closed(int error) override;

  bool is_reading() const { return phase_ == Phase::serving || phase_ == Phase::hung_up; }
  bool take_payload();
  bool take_request(const Geometry& geometry);
  bool has_room(const RequestHeader& header);
  bool attach_buffer(Request& request, bool one_extent);
  void on_input_exhausted();
  bool rest_ends_in_goodbye() const;
  void on_disconnect_request();
  void dispatch(Request& request);
  void update_pause() { setup_.disk->set_paused(!admitted_ || phase_ == Phase::hung_up); }
  void answer(Request& request);
  void recycle(Request& request);
  void resume();

  void on_parking_limit();
  void finish_parking();
  std::vector<std::byte> unanswered_requests() const;

  void on_shutdown_limit();
  void finish();
  void let_go();
  void block_other_writers();
  void settle();
  void expel(std::string_view why);
  void on_tick();

  Setup setup_;
  std::uint64_t inherited_output_ = setup_.connection.unsent.size();  // A predecessor's answers.
  Phase phase_ = Phase::serving;
  bool admitted_ = false;
  bool shutting_down_ = false;
  bool input_ended_ = false;
  bool has_hung_up_ = false;
  bool says_goodbye_ = false;  // A request to disconnect has arrived, perhaps behind others.
  bool stalled_ = false;       // A request has arrived that there is no room for.

  ConnectionBuffers buffers_;
  Pool<Request> requests_;
  Request* receiving_ = nullptr;   // A write whose payload is arriving.
  std::size_t bytes_to_skip_ = 0;  // Its payload, if it is refused.
  List<Request> sending_, left_for_successor_;
  std::uint64_t requests_taken_ = 0;
  std::size_t work_taken_ = 0;  // In this turn.
  unsigned quiet_ticks_ = 0;    // Since the socket last moved.

  Stream stream_;
  Task settle_;
  Timer tick_, hang_up_limit_, shutdown_limit_, parking_limit_, linger_;
};

}  // namespace farblk::nbd
