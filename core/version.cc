#include "farblk/error.h"

namespace farblk {

std::string_view version() { return FARBLK_VERSION; }

}  // namespace farblk
