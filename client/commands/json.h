// The output of --json. The one file behind this header is the only one to include the library.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace farblk::cli {

struct Field;
using Record = std::vector<Field>;

struct Field {
  std::string key;
  std::variant<std::string, std::uint64_t, double, bool, Record, std::vector<Record>,
               std::vector<std::string>>
      value;
};

// Text is made printable on the way.
void print_json(const Record& record);

}  // namespace farblk::cli
