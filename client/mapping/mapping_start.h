// The steps before a mapping exists. Each may wait for a filesystem or a name, so none of them runs
// on the loop, which may be serving other mappings.
#pragma once

#include "block/frontend.h"
#include "client/mapping/mapping_options.h"
#include "client/remote/evidence_file.h"

namespace farblk {

// What a Mapping is made from.
struct MappingParts {
  MappingOptions options;
  Evidence evidence;
  std::shared_ptr<EvidenceFile> evidence_file;
  std::unique_ptr<Frontend> frontend;
};

class MappingStart {
 public:
  // Calls `build` with the parts. If a step or `build` throws, it cleans up and calls `failed`.
  // Neither may destroy it at once.
  MappingStart(SystemLoop& loop, MappingOptions options,
               std::shared_ptr<EvidenceFile> evidence_file,
               std::function<void(MappingParts&)> build, std::function<void(const Error&)> failed);

 private:
  void make_frontend_and_read_keys();
  void fail(const Error& error);

  SystemLoop& loop_;
  MappingParts parts_;
  std::function<void(MappingParts&)> build_;
  std::function<void(const Error&)> failed_;
  Offloader offloader_;
};

}  // namespace farblk
