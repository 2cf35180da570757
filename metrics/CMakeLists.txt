pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)
find_library(CIVETWEB_LIBRARY civetweb REQUIRED)
find_library(CIVETWEB_CPP_LIBRARY civetweb-cpp REQUIRED)
farblk_library(farblk_metrics farblk_block PkgConfig::PROMETHEUS ${CIVETWEB_CPP_LIBRARY}
  ${CIVETWEB_LIBRARY})
