// The client of kv_server.
//
//   g++ kv_client.cc -o kv_client $(pkg-config --cflags --libs farblk)
//   ./kv_client tcp://127.0.0.1:7000 colour blue     stores a value
//   ./kv_client tcp://127.0.0.1:7000 colour          prints it
#include <farblk/client.h>

#include <algorithm>
#include <iostream>

namespace {

constexpr std::size_t kLengthSize = 4;

// Throws the reason if the first attempt fails. Left alone, the client would keep trying.
class Connection {
 public:
  Connection(farblk::Loop& loop, const std::string& uri)
      : loop_(loop),
        client_(
            loop, {.service = "kv", .paths = {uri}},
            {.connected = [this] { loop_.stop(); }, .path = [this](auto& event) { note(event); }}) {
    loop_.run();
    if (failure_) throw farblk::Error(failure_->error, uri, failure_->path.last_error);
    buffer_ = client_.allocate(client_.limits().max_io_size);
  }

  void put(std::string_view key, std::string_view value) {
    if (value.size() > buffer_.bytes().size()) throw farblk::Error(E2BIG, "cannot store the value");
    std::ranges::copy(farblk::bytes_of(value), buffer_.bytes().begin());
    wait(client_.write(slot(), farblk::bytes_of(key), buffer_.bytes().first(value.size()), done()));
  }

  // The server's data lands straight in the registered buffer.
  std::string_view get(std::string_view key) {
    const farblk::Bytes reply = buffer_.bytes();
    wait(client_.read(slot(), farblk::bytes_of(key), reply, done()));
    std::size_t length = 0;
    for (std::size_t i = 0; i < kLengthSize; ++i) {
      length |= std::to_integer<std::size_t>(reply[i]) << (8 * i);
    }
    return farblk::text_of(reply).substr(kLengthSize, length);
  }

 private:
  void note(const farblk::PathEvent& event) {
    if (event.error == 0 || client_.limits().queue_depth != 0) return;
    failure_ = event;
    loop_.stop();
  }

  // With one request at a time, a slot is always free.
  farblk::Slot slot() { return client_.take_slot().value_or(farblk::Slot()); }

  farblk::Completion done() {
    return [this](int status) {
      status_ = status;
      loop_.stop();
    };
  }

  void wait(int submit_error) {
    status_ = submit_error;
    if (submit_error == 0) loop_.run();
    if (status_ != 0) throw farblk::Error(status_, "the request failed");
  }

  farblk::Loop& loop_;
  std::optional<farblk::PathEvent> failure_;
  int status_ = 0;
  farblk::Client client_;
  farblk::Buffer buffer_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: kv_client URI KEY [VALUE]\n";
    return 2;
  }
  const auto loop = farblk::Loop::create();
  Connection connection(*loop, argv[1]);
  if (argc == 4) {
    connection.put(argv[2], argv[3]);
  } else {
    std::cout << connection.get(argv[2]) << "\n";
  }
} catch (const std::exception& error) {
  std::cerr << "kv_client: " << error.what() << "\n";
  return 1;
}
