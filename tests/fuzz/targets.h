// Every parser of ours as a fuzz target. A target aborts if a parser breaks its contract.
#pragma once

#include <string>
#include <vector>

#include "core/loop/system_loop.h"
#include "farblk/types.h"

namespace farblk::fuzz {

struct Target {
  std::string name;
  // Returns whether the input got past the parser, which each input of the corpus must.
  bool (*run)(ConstBytes input);
  std::vector<std::string> corpus;
};

std::vector<Target> wire_targets();
std::vector<Target> text_targets();
std::vector<Target> vhost_targets();
std::vector<Target> nvme_targets();

inline SystemLoop& fuzz_loop() {
  static SystemLoop loop;
  return loop;
}

inline std::vector<Target> all_targets() {
  set_log_handler([](LogLevel, std::string_view) {});
  std::vector<Target> targets = wire_targets();
  for (Target& target : text_targets()) targets.push_back(std::move(target));
  for (Target& target : vhost_targets()) targets.push_back(std::move(target));
  for (Target& target : nvme_targets()) targets.push_back(std::move(target));
  return targets;
}

}  // namespace farblk::fuzz
