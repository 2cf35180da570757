// A program's state as a tree of small text attributes. Nothing is stored: a directory is a
// function that names its entries when asked, and what it captures lives for that one request.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "farblk/error.h"

namespace farblk::tree {

// The values travel on the control socket.
enum class Kind : char {
  directory = 'd',
  value = 'r',    // Read-only.
  setting = 'w',  // Readable and writable.
  action = 'a',   // Writing acts; reading gives the usage.
};

class Directory;
using Lister = std::function<void(Directory&)>;
// Ends a write, with null or the reason. Call it once, on the control socket's loop.
using Done = std::function<void(const Error*)>;
// Both get the text without surrounding white space, and refuse it by throwing an Error.
using Write = std::function<void(const std::string& text)>;
using SlowWrite = std::function<void(const std::string& text, Done done)>;
// For an effect that must not outlast the writer. What it returns is kept until the writer hangs
// up.
using Lease = std::shared_ptr<void>;
using LeasedWrite = std::function<Lease(const std::string& text, Done done)>;

// For a write that is a question. It calls `tell` with the answer, and then `done`.
using Tell = std::function<void(std::string answer)>;
using Query = std::function<void(const std::string& text, Tell tell, Done done)>;

// Names and values may be any text, a peer's too: both are made printable here.
class Directory {
 public:
  struct Node {
    Kind kind = Kind::value;
    std::string text;
    LeasedWrite write;
    Lister list;
    Query query;
  };

  void value(std::string_view name, std::string_view text);
  void value(std::string_view name, std::uint64_t number) { value(name, std::to_string(number)); }
  // A directory of them.
  void values(std::string_view name, std::vector<std::pair<std::string, std::string>> values);
  void setting(std::string_view name, std::string_view text, Write write);
  // `usage` is our own text, and may have several lines.
  void action(std::string_view name, std::string usage, Write write);
  void slow_action(std::string_view name, std::string usage, SlowWrite write);
  void leased_action(std::string_view name, std::string usage, LeasedWrite write);
  void query(std::string_view name, std::string usage, Query ask);
  // An action that takes only "1".
  void trigger(std::string_view name, std::function<void()> act);
  void slow_trigger(std::string_view name, std::function<void(Done)> act);
  void directory(std::string_view name, Lister list);

  std::map<std::string, Node>& nodes() { return nodes_; }

 private:
  void add(std::string_view name, Node node);  // A name that is taken gets "#2", "#3"...
  std::map<std::string, Node> nodes_;
};

// What Directory makes of a name: printable, with "!" for "/" as in sysfs, and never "." or "..".
std::string entry_name(std::string_view text);
// Throws unless `text` is "1".
void require_one(const std::string& text);

struct Entry {
  Kind kind = Kind::value;
  std::string path;  // From the root, without a slash at either end.
  std::string text;  // Without a last newline.
  bool operator==(const Entry&) const = default;
};

inline constexpr int kWholeTree = 32;
// The entry at `path`, then those down to `depth` levels below it, parents first and sorted by
// name. Each directory is listed once. Both functions throw an Error, such as ENOENT.
std::vector<Entry> read(const Lister& root, std::string_view path, int depth);
// The same in steps, for a tree whose listers own all that they capture.
class Reader {
 public:
  Reader(const Lister& root, std::string_view path, int depth);
  ~Reader();
  std::vector<Entry> next(std::size_t most);  // Empty at the end.

 private:
  struct Walk;
  std::unique_ptr<Walk> walk_;
};

// If it throws, `done` is never called.
Lease write(
    const Lister& root, std::string_view path, std::string_view text, Done done,
    Tell tell = [](const std::string&) {});

}  // namespace farblk::tree
