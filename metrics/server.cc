#include "metrics/server.h"

#include <CivetServer.h>

#include "core/log.h"
#include "core/net/socket.h"
#include "core/text.h"
#include "metrics/sheet.h"

namespace farblk {
namespace {

// A scrape that fails must say so: one without series would silence every alert.
class ScrapeHandler final : public CivetHandler {
 public:
  explicit ScrapeHandler(MetricsServer::Describe describe) : describe_(std::move(describe)) {}

  bool handleGet(CivetServer* /*server*/, mg_connection* connection) override try {
    MetricSheet sheet;
    describe_(sheet);
    const std::string text = std::move(sheet).text();
    mg_send_http_ok(connection, "text/plain; version=0.0.4; charset=utf-8",
                    static_cast<long long>(text.size()));
    mg_write(connection, text.data(), text.size());
    return true;
  } catch (const std::exception& error) {
    constexpr int kServerError = 500;
    log::warning("cannot collect metrics: {}", error.what());
    mg_send_http_error(connection, kServerError, "%s", printable(error.what()).c_str());
    return true;
  }

 private:
  MetricsServer::Describe describe_;
};

}  // namespace

Uri to_metrics_address(const std::string& text) {
  try {
    Uri uri = Uri::parse("tcp://" + text);
    if (parse_number(text.substr(text.rfind(':') + 1)) == uri.port) return uri;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it would speak of a URI.
  }
  throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)),
              "expected HOST:PORT, such as 127.0.0.1:9410 or [::1]:9410");
}

struct MetricsServer::Parts {
  Parts(const std::string& endpoints, Describe describe)
      : handler(std::move(describe)),
        server(std::vector<std::string>{"listening_ports", endpoints, "num_threads", "4",
                                        "request_timeout_ms", "2000"}) {
    server.addHandler("/metrics", handler);
  }

  ScrapeHandler handler;
  CivetServer server;
};

std::string MetricsServer::try_to_listen(const Uri& address) {
  std::string endpoints;
  listen_on_each_address(address, [&](const Uri& one) {
    const Uri bound = bound_uri(one, listen_on(one, 1).get());
    const std::string uri = bound.to_string();
    endpoints += (endpoints.empty() ? "" : ",") + uri.substr(uri.find("//") + 2);
    return bound.port;
  });
  return endpoints;
}

MetricsServer::MetricsServer(const Uri& address, Describe describe) {
  try {
    const std::string endpoints =
        try_to_listen(address);  // The web server's errors give no reason.
    parts_ = std::make_unique<Parts>(endpoints, std::move(describe));
    for (const auto endpoint : split(endpoints, ',')) {
      log::info("metrics are at http://{}/metrics", endpoint);
    }
  } catch (const std::exception& error) {
    throw Error(EADDRNOTAVAIL, "cannot serve metrics", error.what());
  }
}

MetricsServer::~MetricsServer() = default;

}  // namespace farblk
