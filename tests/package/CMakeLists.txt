# The guest's systemd scenarios install this package.
add_test(NAME package.is_lintian_clean
  COMMAND ${PROJECT_SOURCE_DIR}/packaging/build-deb ${PROJECT_BINARY_DIR} ${PROJECT_BINARY_DIR}/package)
set_tests_properties(package.is_lintian_clean PROPERTIES LABELS package FIXTURES_SETUP package)
