find_package(Boost REQUIRED COMPONENTS program_options)
find_package(prometheus-cpp REQUIRED)
pkg_check_modules(LIBNBD REQUIRED IMPORTED_TARGET GLOBAL libnbd)
pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET GLOBAL libsystemd)

farblk_library(farblk_daemon farblk_core PkgConfig::LIBNBD)
