#include "core/net/resolver.h"

namespace farblk {

Resolver::Resolver(EventLoop& loop, const std::string& host, std::uint16_t port, Done done)
    : host_(host),
      port_(port),
      done_(std::move(done)),
      answer_at_once_(loop, [this] { answer_at_once(); }),
      lookup_(loop, 1) {
  // A number needs no lookup, and so no thread.
  if (is_numeric_host(host)) {
    answer_at_once_.schedule();
  } else {
    lookup_.fetch([host, port] { return resolve(host, port); }, std::move(done_));
  }
}

void Resolver::answer_at_once() {
  const Done done = std::move(done_);
  std::vector<SocketAddress> addresses;
  try {
    addresses = resolve(host_, port_);
  } catch (const Error& error) {
    return done({}, &error);
  }
  done(std::move(addresses), nullptr);
}

}  // namespace farblk
