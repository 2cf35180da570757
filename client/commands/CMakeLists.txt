find_package(nlohmann_json 3 REQUIRED)
pkg_check_modules(FUSE REQUIRED IMPORTED_TARGET GLOBAL fuse3)
farblk_library(farblk_commands farblk_client farblk_metrics nlohmann_json::nlohmann_json
  PkgConfig::FUSE)
