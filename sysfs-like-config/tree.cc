#include "sysfs-like-config/tree.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <utility>

#include "core/system.h"
#include "core/text.h"

namespace farblk::tree {
namespace {

LeasedWrite without_lease(SlowWrite write) {
  return [write = std::move(write)](const std::string& text, Done done) {
    write(text, std::move(done));
    return Lease();
  };
}

SlowWrite finishing_at_once(Write write) {
  return [write = std::move(write)](const std::string& text, const Done& done) {
    write(text);
    done(nullptr);
  };
}

std::string child_path(const std::string& parent, std::string_view name) {
  return parent.empty() ? std::string(name) : fmt::format("{}/{}", parent, name);
}

// A node, with the directories above it: its functions may refer to what theirs captured.
struct Located {
  std::vector<Directory> ancestors;
  Directory::Node node;
  std::string path;
};

Located locate(const Lister& root, std::string_view path) {
  Located found{.node = {.kind = Kind::directory, .list = root}};
  const auto names = split(path, '/');
  found.ancestors.reserve(std::min<std::size_t>(names.size(), kWholeTree));
  const Lister* list = &root;
  for (const std::string_view name : names) {
    if (name.empty() || name == ".") continue;
    if (found.node.kind != Kind::directory) {
      throw Error(ENOTDIR, "cannot find " + printable(path), found.path + " is not a directory");
    }
    Directory& directory = found.ancestors.emplace_back();
    (*list)(directory);
    const auto next = directory.nodes().find(std::string(name));
    if (next == directory.nodes().end()) {
      throw Error(ENOENT, "cannot find " + printable(path), "there is no such attribute",
                  "'farblk tree' lists them");
    }
    found.node = next->second;
    found.path = child_path(found.path, name);
    list = &next->second.list;
  }
  return found;
}

}  // namespace

void Directory::value(std::string_view name, std::string_view text) {
  add(name, {.kind = Kind::value, .text = printable(text)});
}

void Directory::values(std::string_view name,
                       std::vector<std::pair<std::string, std::string>> values) {
  directory(name, [values = std::move(values)](Directory& out) {
    for (const auto& [key, text] : values) out.value(key, text);
  });
}

void Directory::setting(std::string_view name, std::string_view text, Write write) {
  add(name, {Kind::setting, printable(text), without_lease(finishing_at_once(std::move(write)))});
}

void Directory::action(std::string_view name, std::string usage, Write write) {
  slow_action(name, std::move(usage), finishing_at_once(std::move(write)));
}

void Directory::slow_action(std::string_view name, std::string usage, SlowWrite write) {
  leased_action(name, std::move(usage), without_lease(std::move(write)));
}

void Directory::leased_action(std::string_view name, std::string usage, LeasedWrite write) {
  add(name, {Kind::action, std::move(usage), std::move(write)});
}

void Directory::query(std::string_view name, std::string usage, Query ask) {
  add(name, {.kind = Kind::action, .text = std::move(usage), .query = std::move(ask)});
}

void Directory::trigger(std::string_view name, std::function<void()> act) {
  slow_trigger(name, [act = std::move(act)](const Done& done) {
    act();
    done(nullptr);
  });
}

void Directory::slow_trigger(std::string_view name, std::function<void(Done)> act) {
  slow_action(name, fmt::format("Usage: echo 1 > {}", name),
              [act = std::move(act)](const std::string& text, Done done) {
                require_one(text);
                act(std::move(done));
              });
}

void Directory::directory(std::string_view name, Lister list) {
  add(name, {.kind = Kind::directory, .list = std::move(list)});
}

void Directory::add(std::string_view name, Node node) {
  const std::string wanted = entry_name(name);
  std::string unique = wanted;
  for (int copy = 2; nodes_.contains(unique); ++copy) unique = fmt::format("{}#{}", wanted, copy);
  nodes_.emplace(std::move(unique), std::move(node));
}

std::string entry_name(std::string_view text) {
  std::string name = printable(text);
  std::ranges::replace(name, '/', '!');
  if (name.empty() || name == "." || name == "..") return "!" + name;
  constexpr std::size_t kLongest = 255;  // What the tools that read a mounted tree expect.
  if (name.size() <= kLongest) return name;
  std::size_t end = kLongest - 16;
  while ((static_cast<unsigned char>(name[end]) & 0xc0) == 0x80) --end;  // Whole characters.
  return fmt::format("{}~{:08x}", name.substr(0, end), crc32c(bytes_of(text)));
}

void require_one(const std::string& text) {
  if (text != "1") throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)), "write 1");
}

struct Reader::Walk {
  // A directory with the entries that are still to do. The first may be in progress.
  struct Level {
    Directory directory;
    std::string path;
    bool has_begun_first = false;
  };

  void visit(const Directory::Node& node, std::string path, std::vector<Entry>& entries) {
    entries.push_back({node.kind, path, node.text});
    if (node.kind != Kind::directory || std::ssize(levels) >= depth) return;
    node.list(levels.emplace_back(Level{.path = std::move(path)}).directory);
  }

  Located start;
  int depth = 0;
  bool has_begun = false;
  std::deque<Level> levels;
};

Reader::Reader(const Lister& root, std::string_view path, int depth)
    : walk_(std::make_unique<Walk>()) {
  walk_->start = locate(root, path);
  walk_->depth = depth;
}

Reader::~Reader() = default;

std::vector<Entry> Reader::next(std::size_t most) {
  Walk& walk = *walk_;
  std::vector<Entry> entries;
  if (!std::exchange(walk.has_begun, true)) walk.visit(walk.start.node, walk.start.path, entries);
  while (!walk.levels.empty() && entries.size() < most) {
    Walk::Level& level = walk.levels.back();
    auto& nodes = level.directory.nodes();
    // Not earlier, since the listers beneath a node may refer to what it captured.
    if (std::exchange(level.has_begun_first, true)) nodes.erase(nodes.begin());
    if (nodes.empty()) {
      walk.levels.pop_back();
    } else {
      walk.visit(nodes.begin()->second, child_path(level.path, nodes.begin()->first), entries);
    }
  }
  return entries;
}

std::vector<Entry> read(const Lister& root, std::string_view path, int depth) {
  return Reader(root, path, depth).next(SIZE_MAX);
}

Lease write(const Lister& root, std::string_view path, std::string_view text, Done done,
            Tell tell) {
  const Located found = locate(root, path);
  const std::string action = "cannot write " + printable(path);
  if (found.node.kind == Kind::directory) throw Error(EISDIR, action, "it is a directory");
  if (found.node.query) {
    found.node.query(std::string(trim(text)), std::move(tell), std::move(done));
    return nullptr;
  }
  if (!found.node.write) throw Error(EACCES, action, "it is read-only");
  return found.node.write(std::string(trim(text)), std::move(done));
}

}  // namespace farblk::tree
