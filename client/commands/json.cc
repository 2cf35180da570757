#include "client/commands/json.h"

#include <nlohmann/json.hpp>

#include "client/commands/commands.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

using Json = nlohmann::ordered_json;

struct ToJson {
  Json operator()(const std::string& text) const { return printable(text); }
  Json operator()(std::uint64_t number) const { return number; }
  Json operator()(double number) const { return number; }
  Json operator()(bool truth) const { return truth; }
  Json operator()(const Record& record) const {
    Json object = Json::object();
    for (const Field& field : record) object[field.key] = std::visit(*this, field.value);
    return object;
  }
  template <class Item>
  Json operator()(const std::vector<Item>& items) const {
    Json array = Json::array();
    for (const Item& item : items) array.push_back((*this)(item));
    return array;
  }
};

}  // namespace

void print_json(const Record& record) { print(ToJson()(record).dump(2) + "\n"); }

}  // namespace farblk::cli
