// One table of options, read from the command line and from config files by Boost.Program_options,
// whose headers stay behind this one.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

#include "farblk/error.h"
#include "sysfs-like-config/ini.h"

namespace farblk {

// A mistake on the command line. The program exits 2.
class UsageError : public Error {
 public:
  UsageError(std::string_view action, std::string_view why, std::string_view fix = {});
};

class Options {
 public:
  // Refuses a value by throwing; the option's name or its place in the file is added.
  using Setter = std::function<void(const std::string& value)>;

  Options();
  ~Options();

  // Takes no value on the command line, and yes or no in a file. "help,h" also gives -h.
  Options& flag(const std::string& name, const std::string& help, bool& target);
  Options& value(const std::string& name, const std::string& value_name, const std::string& help,
                 Setter set);
  Options& text(const std::string& name, const std::string& value_name, const std::string& help,
                std::string& target);
  // For a file: another name of a flag that has been declared, or of its opposite.
  enum class Sense : std::uint8_t { same, opposite };
  Options& alias(const std::string& name, const std::string& flag, Sense sense = Sense::same);
  // May be given several times.
  Options& list(const std::string& name, const std::string& value_name, const std::string& help,
                Setter add);

  // Returns the words that are not options. Throws UsageError.
  std::vector<std::string> parse_command_line(const std::vector<std::string>& words);
  // Sets what the command line has not. Errors give the place, the key and the nearest valid one.
  void read(const IniSection& section);

  bool on_command_line(const std::string& name) const;
  std::string help() const;

 private:
  struct Table;
  std::unique_ptr<Table> table_;
};

// For setters. Each throws an Error that says what is expected.
bool to_bool(std::string_view text);  // yes, true, on, 1 and their opposites, in any case.
std::uint64_t to_number(std::string_view text, std::uint64_t least, std::uint64_t most);
std::uint64_t to_size(std::string_view text, std::uint64_t least, std::uint64_t most);
// The size of a disk, or its growth. A small number needs a unit, and a fraction is rounded up to
// whole blocks.
std::uint64_t to_disk_size(std::string_view text);
std::chrono::milliseconds to_duration(std::string_view text);
std::chrono::milliseconds to_timeout(std::string_view text);  // The same, but not 0.

inline constexpr const char* kSlowRequestHelp =
    "log a request that takes longer, with what it waits for (default: 5)";
// Both programs' --poll-us.
inline constexpr const char* kPollHelp =
    "microseconds that a busy thread polls before it sleeps; 0 saves CPU (default: 25)";
std::chrono::microseconds to_poll_limit(std::string_view text);

}  // namespace farblk
