# libfarblk: the same objects that the programs link, with only include/farblk visible.
set(parts farblk_core farblk_protocol farblk_transport)
add_library(libfarblk SHARED)
foreach(part ${parts})
  target_sources(libfarblk PRIVATE $<TARGET_OBJECTS:${part}>)
endforeach()
target_link_libraries(libfarblk PRIVATE ${parts})
target_link_options(libfarblk PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/symbols.map)
target_compile_features(libfarblk INTERFACE cxx_std_20)
set_target_properties(libfarblk PROPERTIES OUTPUT_NAME farblk EXPORT_NAME farblk
  VERSION ${PROJECT_VERSION} SOVERSION 1 LINKER_LANGUAGE CXX)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/farblk)
install(TARGETS libfarblk EXPORT farblk LIBRARY INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/farblk TYPE INCLUDE)
install(EXPORT farblk NAMESPACE farblk:: FILE farblk-config.cmake DESTINATION ${cmake_folder})

include(CMakePackageConfigHelpers)
write_basic_package_version_file(farblk-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/farblk-config-version.cmake DESTINATION ${cmake_folder})

# Relative to the file itself, so that the prefix may be chosen when installing.
file(RELATIVE_PATH includes_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
  ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(farblk.pc.in farblk.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/farblk.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
