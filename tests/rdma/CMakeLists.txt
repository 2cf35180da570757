# It needs an RDMA device, so scenarios in tests/guest run it, not ctest.
add_executable(rdma_test link_test.cc misbehaving_client_test.cc raw_client.cc)
target_link_libraries(rdma_test PRIVATE farblk_transport GTest::gtest_main)

add_library(adapter_shim MODULE adapter_shim.cc)
target_link_libraries(adapter_shim PRIVATE PkgConfig::RDMA ${CMAKE_DL_LIBS})
