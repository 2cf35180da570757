pkg_check_modules(MOUNT REQUIRED IMPORTED_TARGET GLOBAL mount)

farblk_library(farblk_block farblk_core PkgConfig::MOUNT)
