farblk_test(contract_test farblk_daemon farblk_client)
target_sources(contract_test PRIVATE ../e2e/process.cc)
add_dependencies(contract_test farblkd)
