pkg_check_modules(URING REQUIRED IMPORTED_TARGET GLOBAL liburing)
pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET GLOBAL libisal)
pkg_check_modules(GNUTLS REQUIRED IMPORTED_TARGET GLOBAL gnutls)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)
file(GLOB sources CONFIGURE_DEPENDS *.cc loop/*.cc net/*.cc)
add_library(farblk_core STATIC ${sources})
target_link_libraries(farblk_core PUBLIC fmt::fmt Threads::Threads PkgConfig::URING PkgConfig::ISAL
  PkgConfig::GNUTLS PkgConfig::UTF8PROC)
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS FARBLK_VERSION="${PROJECT_VERSION}")

# A target of its own, so that libfarblk does not depend on libsystemd.
add_subdirectory(process)
