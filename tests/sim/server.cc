#include "tests/sim/server.h"

#include "daemon/targets/rnbd/rnbd_target.h"

namespace farblk::sim {
namespace {

std::vector<ExportDefinition> definitions_of(std::span<const ExportSpec> specs) {
  std::vector<ExportDefinition> definitions;
  for (const ExportSpec& spec : specs)
    definitions.push_back({.spec = spec, .place = "the settings"});
  return definitions;
}

}  // namespace

ExportSpec sim_export(const std::string& name, const std::string& target) {
  return ExportSpec::parse(fmt::format("{}={},allow=any,sector-size={}", name, target, kBlockSize));
}

SimServer::SimServer(World& world, SimNetwork& network, Site& site, Options options)
    : options_(std::move(options)),
      control_(world),
      first_worker_(world),
      second_worker_(world),
      exports_(control_, site, site.volume_files,
               std::make_shared<ExportStore>(site.export_files, site),
               {.volumes = {.claim_grace = kSimGrace, .workers = {&first_worker_}},
                .outage_limit = 600s}),
      target_(make_rnbd_target(
          {control_,
           {&first_worker_, &second_worker_},
           exports_.attachments(),
           {{.limits = {options_.queue_depth, 4096}, .path_timeout = 3s, .network = &network}}})),
      restore_exports_(control_, [this] { restore_exports(); }) {
  exports_.open(definitions_of(options_.exports), std::nullopt,
                std::bind_front(&World::run_until, &world));
  accepting_ = target_->listen(Uri::parse("tcp://" + options_.host), Fd()).accepting;
  exports_.start();
  const auto is_open = [this](const ExportSpec& spec) { return exported(spec.name) != nullptr; };
  // The scenario needs its volume even after a violation, at which the world stops running.
  if (!world.run_until([&] { return std::ranges::all_of(options_.exports, is_open); }, 60s))
    throw Abort{world.violation().empty() ? "an export was never opened" : world.violation()};
}

std::shared_ptr<const Export> SimServer::exported(const std::string& name) const {
  const ExportEntry* entry = exports_.table().named(name);
  return entry != nullptr ? entry->exported : nullptr;
}

Answer SimServer::command(const std::function<void(const Done&)>& give) {
  auto answer = std::make_shared<Answer::element_type>();
  control_.post([give, answer] {
    const Done done = [answer](const Error* error) {
      *answer = error != nullptr ? error->what() : "";
    };
    try {
      give(done);
    } catch (const Error& error) {
      done(&error);
    }
  });
  return answer;
}

void SimServer::reload(std::span<const ExportSpec> wanted) {
  exports_.prepare(definitions_of(wanted), std::nullopt, {},
                   [this](ExportTable::Contents contents, const Error* error) {
                     // The disk may just have moved.
                     error == nullptr ? exports_.install(std::move(contents), [] {})
                                      : restore_exports_.start(100ms);
                   });
}

void SimServer::withdraw_exports(Duration time) {
  reload(std::span(options_.exports).first(1));
  restore_exports_.start(time);
}

void SimServer::restore_exports() {
  const ExportEntry& first = *exports_.table().named(options_.exports.front().name);
  for (ExportSpec& spec : std::span(options_.exports).subspan(1))
    spec.target = first.has_ever_moved() ? first.place_of_disk() : spec.target;
  reload(options_.exports);
}

void SimServer::move(const std::string& target, std::uint64_t bytes_per_second) {
  command([=, this](const Done& done) {
    exports_.moves().begin({options_.exports.front().name, target, bytes_per_second, true}, done);
  });
}

void SimServer::cancel_move() {
  command(
      [this](const Done& done) { exports_.moves().cancel(options_.exports.front().name, done); });
}

Answer SimServer::shut_down() {
  return command([this](const Done& done) {
    restore_exports_.cancel();
    exports_.stop([done](bool) { done(nullptr); });
    accepting_.reset();
    target_->stop([] {});
  });
}

}  // namespace farblk::sim
