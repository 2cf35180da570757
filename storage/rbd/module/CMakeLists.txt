find_library(RBD_LIBRARY rbd)
find_library(RADOS_LIBRARY rados)
if(NOT RBD_LIBRARY OR NOT RADOS_LIBRARY)
  message(NOTICE "This build cannot serve rbd:// targets; for those, run 'scripts/install-deps ceph'.")
  return()
endif()

find_package(nlohmann_json 3 REQUIRED)
add_library(farblk_ceph MODULE ceph_client.cc ceph_image.cc monitors.cc)
target_link_libraries(farblk_ceph PRIVATE ${RBD_LIBRARY} ${RADOS_LIBRARY}
  nlohmann_json::nlohmann_json)
# farblkd looks for it relative to itself.
set_target_properties(farblk_ceph PROPERTIES PREFIX "" OUTPUT_NAME ceph
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/farblk)
install(TARGETS farblk_ceph LIBRARY DESTINATION ${CMAKE_INSTALL_BINDIR}/../lib/farblk)
add_dependencies(farblk_storage farblk_ceph)
