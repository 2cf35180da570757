// Tells where two snapshots differ. In doubt it reports too much, and never too little.
#pragma once

#include "daemon/volume/volume.h"

namespace farblk {

// Control thread only, but the result is for any. That keeps neither snapshot open: once one of
// them has gone, all differs.
Comparison comparison_of(const Volume& snapshot, const Volume& baseline);

}  // namespace farblk
