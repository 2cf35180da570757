// Reaches a running program's attribute tree. Every call blocks, and throws an Error on failure:
// the program's own, or ECONNREFUSED if nothing listens.
#pragma once

#include "core/fd.h"
#include "sysfs-like-config/tree.h"

namespace farblk {

// An Error whose sentence was put together by the other program.
class RelayedError : public Error {
 public:
  RelayedError(int code, const std::string& message) : Error(code, {}), message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, it can be copied without throwing.
};

// As tree::read. Gives up on a program that is silent for ten seconds.
std::vector<tree::Entry> read_tree(const std::string& socket_path, std::string_view path,
                                   int depth = tree::kWholeTree);
// Waits for as long as the write takes, and prints what it has made the program warn about. A
// leased action lasts while the result is open.
Fd write_attribute(const std::string& socket_path, std::string_view path, std::string_view text);
// The same for an action that has an answer. Empty for any other.
std::string ask_attribute(const std::string& socket_path, std::string_view path,
                          std::string_view text);

}  // namespace farblk
