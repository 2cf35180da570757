pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-pull)
farblk_library(farblk_daemon farblk_transport farblk_nbd farblk_storage farblk_config
  PkgConfig::PROMETHEUS)

add_executable(farblkd main.cc)
target_link_libraries(farblkd PRIVATE farblk_daemon)
install(TARGETS farblkd)
