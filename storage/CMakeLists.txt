pkg_check_modules(LIBNBD REQUIRED IMPORTED_TARGET GLOBAL libnbd)
farblk_library(farblk_storage farblk_block farblk_process PkgConfig::LIBNBD ${CMAKE_DL_LIBS})
add_subdirectory(rbd/module)
