#pragma once

#include "block/frontend.h"
#include "client/mapping_options.h"

namespace farblk {

// The front-end that the options ask for. May block, and throws if they cannot be used.
std::unique_ptr<Frontend> make_frontend(UringLoop& loop, const MappingOptions& mapping,
                                        const Uuid& owner);

}  // namespace farblk
