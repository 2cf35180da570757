#include "client/listener_frontend.h"

#include <fmt/format.h>

#include "core/log.h"
#include "core/socket.h"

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
      listener_(listen_on(uri_, SOMAXCONN)),
      socket_file_(uri_.value("socket")),
      announce_(loop, [this] { ready_(nullptr); }) {
  uri_ = bound_uri(uri_, listener_.get());
  if (!wants_tls(uri_) && !SocketAddress::local_of(listener_.get()).is_local()) {
    log::warning("mapping {}: whoever can reach {} can use the disk; nbds:// asks for a key",
                 options.mapping_name, uri_.to_string());
  }
}

void ListenerFrontend::start(nbd::Offer offer, std::function<void(const Error*)> ready) {
  offer_ = std::move(offer);
  server_.adopt_listener(std::move(listener_), uri_);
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
  listener_.reset();
  remove_socket_file();
  if (ending == Ending::forced_unmap) server_.drop_clients();
  server_.shutdown(std::move(stopped));
}

void ListenerFrontend::remove_socket_file() {
  if (!socket_file_.empty()) unlink(std::exchange(socket_file_, {}).c_str());
}

}  // namespace farblk
