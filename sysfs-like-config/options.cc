#include "sysfs-like-config/options.h"

#include <fmt/format.h>

#include <fmt/ranges.h>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <map>
#include <set>
#include <sstream>

#include "core/geometry.h"
#include "core/memory.h"
#include "core/text.h"

namespace farblk {
namespace po = boost::program_options;
namespace {

[[noreturn]] void reject_value(std::string_view text, std::string_view expected) {
  throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)),
              fmt::format("expected {}", expected));
}

// "-1" is an operand or a value, not an option.
std::vector<po::option> negative_number(std::vector<std::string>& words) {
  const std::string& word = words.front();
  if (!word.starts_with('-') || !parse_number(word.substr(1))) return {};
  po::option operand;
  operand.value = operand.original_tokens = {word};
  words.erase(words.begin());
  return {operand};
}

}  // namespace

UsageError::UsageError(std::string_view action, std::string_view why, std::string_view fix)
    : Error(EINVAL, action, why, fix) {}

struct Options::Table {
  struct Handler {
    Setter set;
    bool repeatable = false;
  };

  void add(const std::string& name, const po::value_semantic* semantic, const std::string& help,
           Handler handler) {
    description.add_options()(name.c_str(), semantic, help.c_str());
    handlers[description.options().back()->long_name()] = std::move(handler);
  }

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(handlers.size());
    for (const auto& [name, handler] : handlers) all.push_back(name);
    return all;
  }

  std::vector<po::option> parse(const std::vector<std::string>& words) const {
    // No abbreviations: a later option would change what they mean.
    constexpr int kStyle =
        po::command_line_style::unix_style & ~po::command_line_style::allow_guessing;
    try {
      po::command_line_parser parser(words);
      return parser.options(description)
          .style(kStyle)
          .extra_style_parser(negative_number)
          .run()
          .options;
    } catch (const po::unknown_option& error) {
      const std::string word = error.get_option_name();
      const std::size_t start = std::min(word.find_first_not_of('-'), word.size());
      const auto meant = likely_meant(word.substr(start), names());
      throw UsageError(printable(word), "unknown option",
                       meant ? fmt::format("did you mean --{}?", *meant) : "--help lists them");
    } catch (const po::error& error) {
      throw UsageError("bad command line", printable(error.what()));
    }
  }

  po::options_description description{100, 60};
  std::map<std::string, Handler> handlers;
  std::map<std::string, std::pair<std::string, Sense>> aliases;
  std::set<std::string> given;
};

Options::Options() : table_(std::make_unique<Table>()) {}
Options::~Options() = default;

Options& Options::flag(const std::string& name, const std::string& help, bool& target) {
  table_->add(name, po::bool_switch(), help,
              {[&target](const std::string& value) { target = to_bool(value); }});
  return *this;
}

Options& Options::value(const std::string& name, const std::string& value_name,
                        const std::string& help, Setter set) {
  table_->add(name, po::value<std::string>()->value_name(value_name), help, {std::move(set)});
  return *this;
}

Options& Options::text(const std::string& name, const std::string& value_name,
                       const std::string& help, std::string& target) {
  return value(name, value_name, help, [&target](const std::string& given) {
    if (given.empty()) reject_value(given, "some text");
    target = given;
  });
}

Options& Options::alias(const std::string& name, const std::string& flag, Sense sense) {
  table_->aliases[name] = {flag, sense};
  return *this;
}

Options& Options::list(const std::string& name, const std::string& value_name,
                       const std::string& help, Setter add) {
  table_->add(name, po::value<std::string>()->value_name(value_name), help, {std::move(add), true});
  return *this;
}

std::vector<std::string> Options::parse_command_line(const std::vector<std::string>& words) {
  std::vector<std::string> operands;
  for (const po::option& option : table_->parse(words)) {
    if (option.position_key >= 0) {
      operands.push_back(option.value.at(0));
      continue;
    }
    const std::string& name = option.string_key;
    const Table::Handler& handler = table_->handlers.at(name);
    if (!table_->given.insert(name).second && !handler.repeatable) {
      throw UsageError("--" + name, "it is given twice");
    }
    try {
      handler.set(option.value.empty() ? "yes" : option.value[0]);
    } catch (const Error& error) {
      throw UsageError("--" + name, error.what());
    }
  }
  return operands;
}

void Options::read(const IniSection& section) {
  std::map<std::string, std::string> first_place;
  for (const IniEntry& entry : section.entries) {
    const auto alias = table_->aliases.find(entry.key);
    const auto [key, sense] =
        alias != table_->aliases.end() ? alias->second : std::pair(entry.key, Sense::same);
    const auto handler = table_->handlers.find(key);
    if (handler == table_->handlers.end()) {
      const auto meant = likely_meant(key, table_->names());
      throw Error(EINVAL, entry.place, fmt::format("unknown key '{}'", printable(key)),
                  meant ? fmt::format("did you mean '{}'?", *meant)
                        : fmt::format("the keys are {}", fmt::join(table_->names(), ", ")));
    }
    const std::string where = fmt::format("{}: {}", entry.place, entry.key);
    const auto [first, is_new] = first_place.emplace(key, entry.place);
    if (!is_new && !handler->second.repeatable) {
      throw Error(EINVAL, where, "it is already set at " + first->second, "remove one of them");
    }
    if (on_command_line(key)) continue;
    try {
      handler->second.set(sense == Sense::same ? entry.value : to_bool(entry.value) ? "no" : "yes");
    } catch (const Error& error) {
      throw Error(error.code(), where, error.what());
    }
  }
}

bool Options::on_command_line(const std::string& name) const {
  return table_->given.contains(name);
}

std::string Options::help() const {
  std::ostringstream text;
  text << table_->description;
  return text.str();
}

bool to_bool(std::string_view text) {
  const std::string word = to_lower(text);
  if (word == "yes" || word == "true" || word == "on" || word == "1") return true;
  if (word == "no" || word == "false" || word == "off" || word == "0") return false;
  reject_value(text, "yes or no");
}

std::uint64_t to_number(std::string_view text, std::uint64_t least, std::uint64_t most) {
  const auto number = parse_number(text);
  if (number && *number >= least && *number <= most) return *number;
  reject_value(text, fmt::format("a number from {} to {}", least, most));
}

std::chrono::microseconds to_poll_limit(std::string_view text) {
  return std::chrono::microseconds(to_number(text, 0, 10'000));
}

std::uint64_t to_size(std::string_view text, std::uint64_t least, std::uint64_t most) {
  const auto size = parse_size(text);
  if (size && *size >= least && *size <= most) return *size;
  reject_value(text, fmt::format("a size from {} to {}, written like 128K, 1MiB or 1.5T",
                                 format_size(least), format_size(most)));
}

std::uint64_t to_disk_size(std::string_view text) {
  constexpr std::uint64_t kLeastWithoutUnit = 1 << 20;
  const std::uint64_t size = to_size(text, 1, INT64_MAX);
  if (size < kLeastWithoutUnit && parse_number(trim(text))) {
    throw Error(EINVAL, fmt::format("bad value '{}'", text), "it has no unit",
                fmt::format("write {0}G or {0}M, or {0}B if you do mean bytes", size));
  }
  return text.find('.') == std::string_view::npos ? size : round_up(size, kPageSize);
}

std::chrono::milliseconds to_duration(std::string_view text) {
  if (const auto duration = parse_seconds(text)) return *duration;
  reject_value(text, "seconds, written like 15, 0.5 or 250ms");
}

std::chrono::milliseconds to_timeout(std::string_view text) {
  const auto duration = to_duration(text);
  if (duration.count() > 0) return duration;
  reject_value(text, "a time above 0");
}

}  // namespace farblk
