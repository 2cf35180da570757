#include "daemon/export_spec.h"

#include <fmt/format.h>

#include <bit>

#include "core/text.h"
#include "storage/choice.h"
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

void apply_export_option(ExportSpec& spec, std::string_view option, std::string_view whole) {
  if (option == "ro") {
    spec.read_only = true;
  } else if (option == "shared") {
    spec.shared = true;
  } else if (option == "direct") {
    spec.direct = true;
  } else if (option.starts_with("allow=")) {
    spec.allow.emplace_back(std::string(option.substr(option.find('=') + 1)));
  } else if (option.starts_with("id=")) {
    set_id(spec, option.substr(option.find('=') + 1));
  } else if (option.starts_with("sector-size=")) {
    set_sector_size(spec, option.substr(option.find('=') + 1));
  } else {
    reject_export(whole, fmt::format("'{}' is not an option", printable(option)),
                  "the options are ro, shared, direct, allow=RULE, id=TEXT and sector-size=N; "
                  "write a comma in a "
                  "path twice");
  }
}

ExportSpec parse_target(std::string_view text, std::string_view whole) {
  const std::vector<std::string> words = split_at_commas(text);
  ExportSpec spec{.target = words[0]};
  for (std::size_t i = 1; i < words.size(); ++i) apply_export_option(spec, trim(words[i]), whole);
  return spec;
}

void check_export(const ExportSpec& spec) {
  if (spec.name.empty() || spec.name.size() > kMaxNameSize) {
    reject_export(spec.name, fmt::format("its name must have 1 to {} bytes", kMaxNameSize));
  }
  if (spec.target.empty()) reject_export(spec.name, "it has no path");
  if (!is_address(spec.target)) return;
  if (!has_storage_for_address(spec.target)) {
    reject_export(spec.name, "its target is neither a file, a block device nor an NBD address");
  }
  if (spec.direct) reject_export(spec.name, "'direct' is only for files and block devices");
}

}  // namespace

ExportSpec ExportSpec::parse(std::string_view text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    reject_export(text, "it has no name", "write NAME=TARGET, such as disk=/srv/disk.img");
  }
  ExportSpec spec = parse_target(text.substr(equals + 1), text);
  spec.name = text.substr(0, equals);
  check_export(spec);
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
      .value("id", "", "", [&](const std::string& id) { set_id(spec, id); })
      .value("sector-size", "", "", [&](const std::string& size) { set_sector_size(spec, size); })
      .list("allow", "", "", [&](const std::string& rules) {
        for (const auto rule : split(rules, ',')) spec.allow.emplace_back(std::string(trim(rule)));
      });
  keys.read(section);
  try {
    check_export(spec);
  } catch (const Error& error) {
    throw Error(error.code(), section.place, error.what());
  }
  return spec;
}

}  // namespace farblk
