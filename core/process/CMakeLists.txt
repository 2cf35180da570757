pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET GLOBAL libsystemd)
farblk_library(farblk_process farblk_core PkgConfig::SYSTEMD)
