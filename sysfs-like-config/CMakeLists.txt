find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS program_options)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET GLOBAL libsystemd)
farblk_library(farblk_config farblk_core Boost::program_options PkgConfig::SYSTEMD)
