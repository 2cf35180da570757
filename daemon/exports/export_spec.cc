#include "daemon/exports/export_spec.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "core/text.h"
#include "storage/storages.h"
#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

[[noreturn]] void reject_export(std::string_view text, std::string_view why,
                                std::string_view fix = {}) {
  throw Error(EINVAL, fmt::format("bad export '{}'", printable(text)), why, fix);
}

// Two commas in a row stand for one in a word.
std::vector<std::string> split_at_commas(std::string_view text) {
  std::vector<std::string> words(1);
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] != ',') {
      words.back() += text[i];
    } else if (text.substr(i).starts_with(",,")) {
      words.back() += text[i++];
    } else {
      words.emplace_back();
    }
  }
  return words;
}

void set_id(ExportSpec& spec, std::string_view id) {
  if (id.empty() || id.size() > kMaxDiskIdSize) {
    throw Error(EINVAL, "bad id", fmt::format("it must have 1 to {} bytes", kMaxDiskIdSize));
  }
  spec.id = id;
}

void set_sector_size(ExportSpec& spec, std::string_view text) {
  const std::uint64_t size = parse_size(text).value_or(0);
  if (size < 512 || size > 4096 || !std::has_single_bit(size)) {
    throw Error(EINVAL, fmt::format("bad sector size '{}'", printable(text)),
                "expected 512, 1024, 2048 or 4096");
  }
  spec.sector_size = static_cast<std::uint32_t>(size);
}

void set_iops(ExportSpec& spec, std::string_view text) {
  spec.limits.requests_per_second = to_number(text, 0, 100'000'000);
}

void set_bps(ExportSpec& spec, std::string_view text) {
  spec.limits.bytes_per_second = to_size(text, 0, std::uint64_t{1} << 40);
}

void set_burst(ExportSpec& spec, std::string_view text) {
  spec.limits.burst = to_duration(text);
  if (spec.limits.burst <= std::chrono::hours(1)) return;
  throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)),
              "expected at most 3600 seconds");
}

void set_format(ExportSpec& spec, std::string_view text) {
  if (text != "raw") {
    throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)), "only raw disks are served",
                "convert the image with 'qemu-img convert -O raw'");
  }
  spec.is_raw = true;
}

void set_on_full(ExportSpec& spec, std::string_view text) {
  if (text != "wait" && text != "fail")
    throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)), "expected wait or fail");
  spec.waits_for_room = text == "wait";
}

struct Switch {
  std::string_view on, off;
  bool ExportSpec::* field;
};
constexpr std::array kSwitches{
    Switch{"ro", "rw", &ExportSpec::read_only}, Switch{"shared", "no-shared", &ExportSpec::shared},
    Switch{"direct", "no-direct", &ExportSpec::direct},
    Switch{"sync", "no-sync", &ExportSpec::sync}, Switch{"no-trim", "trim", &ExportSpec::no_trim}};

struct ValueOption {
  std::string_view key;
  void (*set)(ExportSpec&, std::string_view);
};
constexpr std::array kValueOptions{
    ValueOption{"id", set_id},          ValueOption{"sector-size", set_sector_size},
    ValueOption{"iops", set_iops},      ValueOption{"bps", set_bps},
    ValueOption{"burst", set_burst},    ValueOption{"format", set_format},
    ValueOption{"on-full", set_on_full}};

// Returns false if there is no such option.
bool apply_option(ExportSpec& spec, std::string_view option) {
  for (const Switch& known : kSwitches) {
    if (option != known.on && option != known.off) continue;
    spec.*known.field = option == known.on;
    return true;
  }
  const std::size_t equals = option.find('=');
  const auto* known = std::ranges::find(kValueOptions, option.substr(0, equals), &ValueOption::key);
  if (equals == std::string_view::npos || known == kValueOptions.end()) return false;
  try {
    known->set(spec, option.substr(equals + 1));
  } catch (const Error& error) {
    throw Error(error.code(), known->key, error.what());
  }
  return true;
}

// Returns whether they included access rules.
bool apply_options(ExportSpec& spec, std::span<const std::string> options, std::string_view whole) {
  bool has_new_writers = false;
  bool has_new_readers = false;
  for (const std::string& untrimmed : options) {
    const std::string_view option = trim(untrimmed);
    const std::string_view rule = option.substr(option.find('=') + 1);
    if (option.starts_with("allow=")) {
      if (!std::exchange(has_new_writers, true)) spec.access.writers.clear();
      spec.access.writers.emplace_back(std::string(rule));
    } else if (option.starts_with("allow-ro=")) {
      if (!std::exchange(has_new_readers, true)) spec.access.readers.clear();
      if (rule != "none") spec.access.readers.emplace_back(std::string(rule));
    } else if (!apply_option(spec, option)) {
      reject_export(
          whole, fmt::format("'{}' is not an option", printable(option)),
          fmt::format("the options are {}; write a comma in a path twice", kExportOptions));
    }
  }
  return has_new_writers || has_new_readers;
}

ExportSpec parse_target(std::string_view text, std::string_view whole) {
  const std::vector<std::string> words = split_at_commas(text);
  ExportSpec spec{.target = words[0]};
  apply_options(spec, std::span(words).subspan(1), whole);
  return spec;
}

std::string with_commas_doubled(std::string_view text) {
  return fmt::to_string(fmt::join(split(text, ','), ",,"));
}

}  // namespace

void ExportSpec::check() const {
  if (name.empty() || name.size() > kMaxNameSize) {
    reject_export(name, fmt::format("its name must have 1 to {} bytes", kMaxNameSize));
  }
  if (target.empty()) reject_export(name, "it has no path");
  if (!is_address(target)) return;
  if (!has_storage_for_address(target)) {
    reject_export(name, "its target is neither a file, a block device, an NBD address nor rbd://");
  }
  if (direct) reject_export(name, "'direct' is only for files and block devices");
}

bool ExportSpec::apply(std::span<const std::string> words) {
  std::vector<std::string> options;
  for (const std::string& word : words)
    std::ranges::move(split_at_commas(word), std::back_inserter(options));
  return apply_options(*this, options, name);
}

std::vector<std::string> ExportSpec::option_words() const {
  std::vector<std::string> words;
  for (const Switch& known : kSwitches) {
    if (this->*known.field) words.emplace_back(known.on);
  }
  for (const AccessRule& rule : access.writers)
    words.push_back("allow=" + with_commas_doubled(rule.text()));
  for (const AccessRule& rule : access.readers)
    words.push_back("allow-ro=" + with_commas_doubled(rule.text()));
  if (!id.empty()) words.push_back("id=" + with_commas_doubled(id));
  if (is_raw) words.emplace_back("format=raw");
  if (!waits_for_room) words.emplace_back("on-full=fail");
  const auto add_number = [&](std::string_view key, std::uint64_t value) {
    if (value != 0) words.push_back(fmt::format("{}={}", key, value));
  };
  add_number("sector-size", sector_size);
  add_number("iops", limits.requests_per_second);
  add_number("bps", limits.bytes_per_second);
  if (limits.burst != RateLimits::kDefaultBurst)
    words.push_back(fmt::format("burst={}ms", limits.burst.count()));
  return words;
}

void ExportSpec::move_to(const std::string& new_target) {
  target = new_target;
  if (!is_address(target)) return;
  direct = false;
  id.clear();
}

void ExportSpec::take_live_options(const ExportSpec& other) {
  access = other.access;
  no_trim = other.no_trim;
  limits = other.limits;
  waits_for_room = other.waits_for_room;
}

bool ExportSpec::is_opened_like(const ExportSpec& other) const {
  ExportSpec adjusted = *this;
  adjusted.take_live_options(other);
  return adjusted == other;
}

ExportSpec ExportSpec::parse(std::string_view text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    reject_export(text, "it has no name", "write NAME=TARGET, such as disk=/srv/disk.img");
  }
  ExportSpec spec = parse_target(text.substr(equals + 1), text);
  spec.name = text.substr(0, equals);
  spec.check();
  return spec;
}

ExportSpec ExportSpec::parse_search_path(std::string_view text) {
  ExportSpec spec = parse_target(text, text);
  if (spec.target.empty() || is_address(spec.target)) reject_export(text, "it names no folder");
  if (!spec.id.empty()) reject_export(text, "the disks under a search path cannot share one id");
  return spec;
}

ExportSpec ExportSpec::from_section(const IniSection& section) {
  ExportSpec spec{.name = section.name};
  Options keys;
  keys.text("path", "", "", spec.target)
      .flag("read-only", "", spec.read_only)
      .flag("shared", "", spec.shared)
      .flag("direct", "", spec.direct)
      .flag("sync", "", spec.sync)
      .flag("no-trim", "", spec.no_trim)
      .list("allow", "", "",
            [&](const std::string& rules) { spec.access.add(Right::write, rules); })
      .list("allow-ro", "", "",
            [&](const std::string& rules) { spec.access.add(Right::read, rules); });
  for (const ValueOption& option : kValueOptions) {
    keys.value(std::string(option.key), "", "",
               [&spec, set = option.set](const std::string& text) { set(spec, text); });
  }
  for (const Switch& known : kSwitches) {
    const std::string key(known.on == "ro" ? "read-only" : known.on);
    keys.alias(std::string(known.on), key)
        .alias(std::string(known.off), key, Options::Sense::opposite);
  }
  keys.read(section);
  try {
    spec.check();
  } catch (const Error& error) {
    throw Error(error.code(), section.place, error.what());
  }
  return spec;
}

}  // namespace farblk
