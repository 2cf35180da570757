#include "nbd/listener_frontend.h"

#include <fmt/format.h>

#include "core/log.h"
#include "core/net/socket.h"

namespace farblk {
namespace {

Uri parse_listener_uri(const std::string& text) {
  Uri uri = Uri::parse(text);
  if (!uri.is_nbd()) {
    throw Error(EINVAL, "cannot listen on " + uri.to_string(), "it is not an NBD address",
                "use nbd://HOST:PORT or nbd+unix:///?socket=PATH");
  }
  uri.is_unix() ? uri.allow_only({"socket"}) : uri.allow_only({});
  return uri;
}

bool wants_tls(const Uri& uri) { return uri.scheme.starts_with("nbds"); }

}  // namespace

ListenerFrontend::ListenerFrontend(UringLoop& loop, const FrontendOptions& options)
    : uri_(parse_listener_uri(options.nbd_uri)),
      tls_(options.tls),
      server_(loop, *this, {.tls = tls_}),
      socket_file_(uri_.value("socket")),
      announce_(loop, [this] { ready_(nullptr); }) {
  listen_on_each_address(uri_, [&](const Uri& one) {
    const int socket = listeners_.emplace_back(listen_on(one, SOMAXCONN)).get();
    const Uri bound = bound_uri(one, socket);
    if (!wants_tls(bound) && !SocketAddress::local_of(socket).is_local()) {
      log::warning("mapping {}: whoever can reach {} can use the disk; nbds:// asks for a key",
                   options.mapping_name, bound.to_string());
    }
    return bound.port;
  });
  uri_ = bound_uri(uri_, listeners_.front().get());
}

void ListenerFrontend::start(nbd::Offer offer, std::function<void(const Error*)> ready) {
  offer_ = std::move(offer);
  for (Fd& listener : std::exchange(listeners_, {}))
    server_.adopt_listener(std::move(listener), uri_);
  ready_ = std::move(ready);
  announce_.schedule();
}

std::optional<nbd::Offer> ListenerFrontend::find(const std::string& name, const Peer&) {
  // The name in our own URI counts too, since that is the URI that we print.
  if (name.empty() || name == offer_.name || name == uri_.path) return offer_;
  return std::nullopt;
}

std::string ListenerFrontend::usage() const {
  const std::size_t count = server_.client_count();
  if (count == 0) return "";
  return count == 1 ? "an NBD client is connected"
                    : fmt::format("{} NBD clients are connected", count);
}

void ListenerFrontend::stop(Ending ending, std::function<void()> stopped) {
  announce_.cancel();
  listeners_.clear();
  remove_socket_file();
  if (ending == Ending::forced_unmap) server_.drop_clients();
  server_.shutdown(std::move(stopped));
}

void ListenerFrontend::remove_socket_file() {
  if (!socket_file_.empty()) unlink(std::exchange(socket_file_, {}).c_str());
}

}  // namespace farblk
