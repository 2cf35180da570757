pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-pull)
farblk_library(farblk_metrics farblk_block PkgConfig::PROMETHEUS)
