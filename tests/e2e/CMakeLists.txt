pkg_check_modules(E2E_NBD REQUIRED IMPORTED_TARGET libnbd)
farblk_test(e2e_test farblk_core PkgConfig::E2E_NBD)
target_compile_definitions(e2e_test PRIVATE FARBLK_FIO_JOBS="${PROJECT_SOURCE_DIR}/tests/fio")
