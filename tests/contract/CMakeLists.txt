farblk_test(contract_test farblk_daemon farblk_client)
target_sources(contract_test PRIVATE ../e2e/process.cc)
add_dependencies(contract_test farblkd)

# One cluster serves all of its cases.
add_test(NAME Every/DiskContract.OnCeph
  COMMAND ${PROJECT_SOURCE_DIR}/scripts/scratch-ceph $<TARGET_FILE:contract_test>)
set_tests_properties(Every/DiskContract.OnCeph PROPERTIES LABELS ceph TIMEOUT 600
  ENVIRONMENT FARBLK_TEST_CEPH=1)
