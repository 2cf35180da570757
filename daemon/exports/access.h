// Who may use which export.
#pragma once

#include "daemon/exports/export_table.h"

namespace farblk {

// Null if nobody may open it: a snapshot whose export has gone, or one with a damaged record.
const AccessRules* rules_of(const ExportTable& table, const ExportDefinition& definition);
// A client with several paths has the right of the weakest.
Right right_to(const ExportTable& table, const ExportDefinition& definition,
               std::span<const Peer> peers);

// The one export that the peers may see, snapshots aside. Empty if there is not just one.
std::string only_name_for(const ExportTable& table, std::span<const Peer> peers);

// Whether a peer may go on with an export that is open. It has its own copy of the rules, and so is
// for any thread.
using Admission = std::function<bool(const Peer&)>;
// Empty if nobody may, since the export has gone or has changed its terms.
Admission admission_to(const ExportTable& table, const Export& opened, Right needed);

}  // namespace farblk
