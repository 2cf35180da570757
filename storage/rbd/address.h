#pragma once

#include <string>

namespace farblk::rbd {

// rbd://POOL[/NAMESPACE]/IMAGE[@SNAPSHOT][?conf=FILE&user=NAME]
struct Address {
  std::string pool, name_space, image, snapshot;
  std::string conf, user;  // Empty for Ceph's defaults.

  static bool is_meant(const std::string& text);  // By its scheme alone.
  static Address parse(const std::string& text);  // Throws an Error that shows the right form.
  std::string to_string() const;
  bool operator==(const Address&) const = default;
};

}  // namespace farblk::rbd
