file(GLOB sources CONFIGURE_DEPENDS *.cc mapping/*.cc remote/*.cc bench/*.cc backup/*.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
add_library(farblk_client STATIC ${sources})
target_link_libraries(farblk_client PUBLIC farblk_transport farblk_nbd farblk_nvme farblk_ublk
  farblk_vhost farblk_config)

add_subdirectory(commands)

add_executable(farblk main.cc)
target_link_libraries(farblk PRIVATE farblk_commands)
install(TARGETS farblk)
