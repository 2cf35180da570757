#include <fmt/format.h>

#include "client/commands/json.h"
#include "client/commands/session_options.h"
#include "client/commands/table.h"
#include "client/remote/errands.h"
#include "core/loop/system_loop.h"
#include "core/net/uri.h"
#include "core/text.h"

namespace farblk::cli {

int run_list(Invocation& call) {
  ClientOptions options{.outage_limit = std::chrono::seconds(10)};
  bool json = false;
  call.options().flag("json", "print JSON", json);
  add_path_options(call.options(), options);
  add_session_options(call.options(), options);
  for (const std::string& uri : call.parse(0, 1)) options.paths.push_back(uri);
  if (options.paths.empty()) call.reject("it needs the server's URI");
  try {
    if (Uri::parse(options.paths.back()).is_nbd()) {
      throw Error(EINVAL, printable(options.paths.back()), "'nbdinfo --list' is for NBD addresses");
    }
  } catch (const Error& error) {
    call.reject(error.what());
  }

  Table table({"EXPORT", ">SIZE", "ACCESS"});
  std::vector<Record> records;
  SystemLoop loop;
  for (const ExportListing& entry : fetch_exports(loop, options)) {
    table.add({entry.name, format_size(entry.size),
               entry.read_only ? "read-only"
               : entry.shared  ? "shared"
                               : "read-write"});
    records.push_back({{"name", entry.name},
                       {"size", entry.size},
                       {"read_only", entry.read_only},
                       {"shared", entry.shared}});
  }
  const Record document{{"exports", records}};
  json ? print_json(document) : print(table.text());
  return 0;
}

}  // namespace farblk::cli
