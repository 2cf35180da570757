#include "sysfs-like-config/tree.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>

#include "core/system.h"
#include "core/text.h"

namespace farblk::tree {
namespace {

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

void collect(const Directory::Node& node, const std::string& path, int depth,
             std::vector<Entry>& entries) {
  entries.push_back({node.kind, path, node.text});
  if (node.kind != Kind::directory || depth <= 0) return;
  Directory directory;
  node.list(directory);
  for (const auto& [name, child] : directory.nodes()) {
    collect(child, child_path(path, name), depth - 1, entries);
  }
}

}  // namespace

void Directory::value(std::string_view name, std::string_view text) {
  add(name, {.kind = Kind::value, .text = printable(text)});
}

void Directory::setting(std::string_view name, std::string_view text, Write write) {
  add(name, {Kind::setting, printable(text), finishing_at_once(std::move(write))});
}

void Directory::action(std::string_view name, std::string usage, Write write) {
  slow_action(name, std::move(usage), finishing_at_once(std::move(write)));
}

void Directory::slow_action(std::string_view name, std::string usage, SlowWrite write) {
  add(name, {Kind::action, std::move(usage), std::move(write)});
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

std::vector<Entry> read(const Lister& root, std::string_view path, int depth) {
  const Located found = locate(root, path);
  std::vector<Entry> entries;
  collect(found.node, found.path, depth, entries);
  return entries;
}

void write(const Lister& root, std::string_view path, std::string_view text, Done done) {
  const Located found = locate(root, path);
  const std::string action = "cannot write " + printable(path);
  if (found.node.kind == Kind::directory) throw Error(EISDIR, action, "it is a directory");
  if (!found.node.write) throw Error(EACCES, action, "it is read-only");
  found.node.write(std::string(trim(text)), std::move(done));
}

}  // namespace farblk::tree
