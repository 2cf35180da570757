#pragma once

#include "client/remote/evidence.h"
#include "core/process/state_file.h"

namespace farblk {

// A mapping's evidence, kept beside the control socket. It is named after that socket, whose lock
// therefore guards it too. Every call throws on failure.
class EvidenceFile {
 public:
  EvidenceFile(const std::string& control_socket, const std::string& mapping_name);

  // Takes over from the last run, if there was one, and records that this one has begun.
  Evidence begin_run(const Uuid& new_owner);
  void store(const Evidence& evidence) { folder_.save(name_, evidence.to_record()); }
  void remove() { folder_.remove(name_); }

 private:
  StateDirectory folder_;
  std::string name_;
};

}  // namespace farblk
