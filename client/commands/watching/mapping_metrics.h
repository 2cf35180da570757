// The metrics of mappings. They are made from the attributes, so that --metrics and
// 'farblk metrics' cannot differ.
#pragma once

#include <string>

namespace farblk {
class MetricSheet;
}

namespace farblk::cli {

// Asks the program at that socket, so call it on another thread than that program's loop.
void describe_mappings_at(const std::string& control_socket, MetricSheet& sheet);

}  // namespace farblk::cli
