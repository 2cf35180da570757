# Built with the tests, which run them. Outside the tree, find_package(farblk) gives farblk::farblk.
foreach(example kv_server kv_client)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE libfarblk)
endforeach()
