pkg_check_modules(RDMA REQUIRED IMPORTED_TARGET GLOBAL libibverbs librdmacm)
farblk_library(farblk_transport farblk_core farblk_protocol PkgConfig::RDMA)
add_subdirectory(library)
