#include "nbd/listener_frontend.h"

#include <fmt/format.h>

#include "core/log.h"
#include "core/loop/join.h"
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

ListenerFrontend::ListenerFrontend(SystemLoop& loop, const FrontendOptions& options)
    : mapping_name_(options.mapping_name),
      uri_(parse_listener_uri(options.address)),
      access_(options.access),
      writer_(std::make_shared<nbd::SoleWriter>(mapping_name_)),
      tls_(options.tls),
      server_(loop, *this,
              {.tls = {.loaded = wants_tls(uri_) ? load_server_credentials(tls_) : nullptr}}),
      socket_file_(uri_.value("socket")),
      announce_(loop, [this] { ready_(nullptr); }),
      key_reader_(loop, 1),
      file_remover_(loop, 1) {
  listen_on_each_address(uri_, [&](const Uri& one) {
    const int socket =
        listeners_.emplace_back(listen_on(one, SOMAXCONN, options.socket_access)).get();
    const Uri bound = bound_uri(one, socket);
    if (!wants_tls(bound) && !SocketAddress::local_of(socket).is_local() && access_.empty()) {
      log::warning(
          "mapping {}: no other machine may use {}; add --allow with the clients' address or "
          "network, or --allow any",
          options.mapping_name, bound.to_string());
    }
    return bound.port;
  });
  uri_ = bound_uri(uri_, listeners_.front().get());
}

void ListenerFrontend::start(Offer offer, std::function<void(const Error*)> ready) {
  offer_ = std::move(offer);
  for (EventLoop* loop : offer_.further_loops) server_.add_worker(*loop);
  for (Fd& listener : std::exchange(listeners_, {}))
    server_.adopt_listener(std::move(listener), uri_);
  ready_ = std::move(ready);
  announce_.schedule();
}

void ListenerFrontend::reload_keys() {
  if (!wants_tls(uri_)) return;
  key_reader_.fetch([files = tls_] { return load_server_credentials(files); },
                    [this](const std::shared_ptr<const TlsCredentials>& keys, const Error* error) {
                      if (error != nullptr) {
                        return log::error("mapping {} keeps its old keys: {}", mapping_name_,
                                          error->what());
                      }
                      server_.reload_tls({.loaded = keys});
                    });
}

std::vector<std::string> ListenerFrontend::list(const Peer& peer) {
  if (access_.right_of(peer) == Right::none) return {};
  return {offer_.name};
}

void ListenerFrontend::find(const std::string& name, const Peer& peer, Found found) {
  // The name in our own URI counts too, since that is the URI that we print.
  if (!name.empty() && name != offer_.name && name != uri_.path) return found(std::nullopt);
  const Right right = access_.right_of(peer);
  if (right == Right::none) {
    log::warning("mapping {}: no allow rule admits {}; --allow {} would", mapping_name_,
                 describe_peer(peer), rule_for(peer));
    return found(std::nullopt);
  }
  Offer offer = offer_;
  offer.geometry.read_only |= right == Right::read;
  const bool has_one_writer_anyway = uri_.is_unix() && !wants_tls(uri_);
  if (!offer.geometry.read_only && !has_one_writer_anyway) {
    offer.open = [open = offer_.open, writer = writer_, peer](EventLoop& loop) {
      return writer->guard(loop, open(loop), peer);
    };
  }
  found(std::move(offer));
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
  Join all_stopped(std::move(stopped));
  file_remover_.offload(
      [file = std::exchange(socket_file_, {})] {
        if (!file.empty()) unlink(file.c_str());
      },
      [done = all_stopped.add_part()](const Error*) { done(); });
  if (ending == Ending::forced_unmap) server_.drop_clients();
  server_.shutdown(all_stopped.add_part());
}

}  // namespace farblk
