# The scenarios share a boot, which is a ctest fixture. Each one's test then shows its result.
file(GLOB files CONFIGURE_DEPENDS test_*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
set(report ${CMAKE_CURRENT_SOURCE_DIR}/report)

foreach(file ${files})
  cmake_path(GET file STEM stem)
  set(boot boot)
  set(option "")
  if(stem MATCHES "^test_systemd")
    set(boot boot_systemd)
    set(option --systemd)
  endif()
  set(out ${CMAKE_CURRENT_BINARY_DIR}/${boot})

  if(NOT TEST guest.${boot})
    add_test(NAME guest.${boot} COMMAND ${report} boot ${out} ${option})
    set_tests_properties(guest.${boot} PROPERTIES LABELS guest FIXTURES_SETUP guest_${boot}
      RUN_SERIAL TRUE TIMEOUT 2700 ENVIRONMENT FARBLK_BIN=${PROJECT_BINARY_DIR}/bin)
  endif()

  if(option)
    set_tests_properties(guest.${boot} PROPERTIES FIXTURES_REQUIRED package)
  endif()

  file(STRINGS ${file} lines REGEX "^def test_")
  string(REGEX MATCHALL "def test_[A-Za-z0-9_]+" functions "${lines}")
  string(REGEX REPLACE "^test_" "" group ${stem})
  foreach(function ${functions})
    string(REPLACE "def test_" "${group}." scenario ${function})
    add_test(NAME guest.${scenario} COMMAND ${report} show ${out} ${scenario})
    set_tests_properties(guest.${scenario} PROPERTIES LABELS guest FIXTURES_REQUIRED guest_${boot})
  endforeach()
endforeach()
