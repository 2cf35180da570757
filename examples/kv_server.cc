// An in-memory key-value server. A request's header is the key: a write stores its data as the
// value, and a read gets the value's length (4 bytes, little-endian) and then the value.
//
//   g++ kv_server.cc -o kv_server $(pkg-config --cflags --libs farblk)
//   ./kv_server tcp://127.0.0.1:7000 [rdma://192.0.2.1:7000]...
#include <farblk/server.h>

#include <algorithm>
#include <cerrno>
#include <iostream>
#include <map>

namespace {

constexpr std::size_t kLengthSize = 4;

class Store final : public farblk::Service {
 public:
  std::optional<farblk::Refusal> connected(farblk::Session& session) override {
    std::clog << "a client connected from " << session.peer().address << "\n";
    return std::nullopt;
  }

  // After a failover this may see a request twice, which stores the same value again.
  int data_received(farblk::Session& session, farblk::Request request) override {
    if (request.data().size() + kLengthSize > session.limits().max_io_size) return E2BIG;
    values_[std::string(farblk::text_of(request.header()))] = farblk::text_of(request.data());
    return farblk::resp_rdma(request, 0);
  }

  int write_requested(farblk::Session& /*session*/, farblk::Request request) override {
    const auto found = values_.find(std::string(farblk::text_of(request.header())));
    if (found == values_.end()) return ENOENT;  // The client gets it as the request's status.
    const farblk::ConstBytes value = farblk::bytes_of(found->second);
    const farblk::Bytes slot = request.data();
    if (kLengthSize + value.size() > slot.size()) return EMSGSIZE;

    std::ranges::fill(slot, std::byte{0});
    for (std::size_t i = 0; i < kLengthSize; ++i) {
      slot[i] = static_cast<std::byte>(value.size() >> (8 * i));
    }
    std::ranges::copy(value, slot.subspan(kLengthSize).begin());
    return farblk::resp_rdma(request, 0);
  }

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) {
    std::cerr << "usage: kv_server URI...\n";
    return 2;
  }
  const auto loop = farblk::Loop::create();
  Store store;
  farblk::Server server(*loop, {.limits = {.queue_depth = 16, .max_io_size = 64 << 10}});
  server.register_service("kv", store);

  std::vector<farblk::Listener> listeners;
  for (const char* uri : std::span(argv + 1, argc - 1)) {
    listeners.push_back(server.listen(uri));
    std::cout << listeners.back().uri() << "\n" << std::flush;
  }
  loop->run();
} catch (const std::exception& error) {
  std::cerr << "kv_server: " << error.what() << "\n";
  return 1;
}
