#include "client/remote/evidence_file.h"

#include "core/process/locations.h"

namespace farblk {

EvidenceFile::EvidenceFile(const std::string& control_socket, const std::string& mapping_name)
    : folder_(folder_of(control_socket)),
      name_(file_name_of(control_socket) + "." + to_file_name(mapping_name) + ".evidence") {}

Evidence EvidenceFile::begin_run(const Uuid& new_owner) {
  Evidence evidence = Evidence::for_new_run(folder_.load(name_), new_owner);
  store(evidence);
  return evidence;
}

}  // namespace farblk
