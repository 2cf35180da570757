farblk_library(farblk_daemon farblk_transport farblk_nbd farblk_nvme farblk_storage
  farblk_config farblk_metrics)

add_executable(farblkd main.cc)
target_link_libraries(farblkd PRIVATE farblk_daemon)
install(TARGETS farblkd)
