pkg_check_modules(URING REQUIRED IMPORTED_TARGET GLOBAL liburing)
pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET GLOBAL libisal)
pkg_check_modules(GNUTLS REQUIRED IMPORTED_TARGET GLOBAL gnutls)
farblk_library(farblk_core fmt::fmt Threads::Threads PkgConfig::URING PkgConfig::ISAL
  PkgConfig::GNUTLS)
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS FARBLK_VERSION="${PROJECT_VERSION}")
