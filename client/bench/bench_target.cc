#include "client/bench/bench_target.h"

#include <fmt/format.h>

#include "client/remote/errands.h"
#include "nbd/load_client.h"
#include "nvme/load_client.h"
#include "vhost/load_client.h"

namespace farblk::cli {

std::optional<Uri> as_foreign_server(const std::string& path) {
  const Uri uri =
      to_lower(path).starts_with("nvme") ? Uri::parse(path, kNvmeSchemes) : Uri::parse(path);
  return uri.is_nbd() || uri.is_nvme() ? std::optional(uri) : std::nullopt;
}

BenchTarget::BenchTarget(SystemLoop& loop, const std::string& export_name,
                         const ClientOptions& options, const Load& load, std::size_t sessions,
                         const bool& interrupted)
    : loop_(loop) {
  if (auto foreign = as_foreign_server(options.paths.front())) {
    Uri& uri = *foreign;
    if (uri.path.empty()) uri.path = export_name;
    if (uri.is_nvme())
      other_disks_ = nvme::connect_load_client(loop, uri, sessions, load.block_size);
    while (other_disks_.size() < sessions)
      other_disks_.push_back(nbd::connect_load_client(loop, uri));
    return;
  }
  // A server limits the handshakes that are unfinished.
  constexpr std::size_t kOpeningAtOnce = 16;
  for (std::size_t open = 0; open < sessions; ++open) {
    while (sessions_.size() < std::min(sessions, open + kOpeningAtOnce)) {
      ClientOptions own = options;
      if (sessions > 1 && !own.session_name.empty()) {
        own.session_name += fmt::format("-{}", sessions_.size());
      }
      start_session(export_name, std::move(own), load);
    }
    await_first_open(loop, *sessions_[open].volume, export_name, interrupted);
  }
}

BenchTarget::BenchTarget(SystemLoop& loop, const std::string& vhost_socket, const Load& load)
    : loop_(loop) {
  other_disks_.push_back(
      vhost::connect_load_client(loop, vhost_socket, load.depth, load.memory_size()));
}

void BenchTarget::start_session(const std::string& export_name, ClientOptions options,
                                const Load& load) {
  auto volume = std::make_unique<RemoteVolume>(
      loop_,
      RemoteOptions{.name = "bench",
                    .export_name = export_name,
                    .mode = load.writes ? AccessMode::read_write : AccessMode::read_only,
                    .session = std::move(options),
                    .replay = {.memory = 0, .idle_flush = {}},
                    .waits_for_room = false,
                    .evidence = Evidence::for_new_run(std::nullopt, loop_.random_uuid())},
      [&](const ClientOptions& own) {
        return std::make_shared<Uplink>(loop_, own, load.memory_size());
      });
  auto disk = volume->open_ungated(loop_);
  sessions_.push_back({std::move(volume), std::move(disk)});
}

std::vector<Disk*> BenchTarget::disks() const {
  std::vector<Disk*> all;
  all.reserve(sessions_.size() + other_disks_.size());
  for (const Session& session : sessions_) all.push_back(session.disk.get());
  for (const auto& disk : other_disks_) all.push_back(disk.get());
  return all;
}

void BenchTarget::close() {
  for (Session& session : sessions_) {
    session.volume->close(false, [this](int error) {
      ++closed_;
      if (error != 0) close_error_ = error;
    });
  }
  const bool finished =
      loop_.run_until([this] { return closed_ == sessions_.size(); }, std::chrono::minutes(10));
  if (!finished || close_error_ != 0) {
    throw Error(finished ? close_error_ : ETIMEDOUT, "cannot flush and close the disk");
  }
}

}  // namespace farblk::cli
