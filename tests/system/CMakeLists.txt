# Debian's python3-* packages are for this interpreter, whichever one comes first on the PATH.
set(FARBLK_PYTHON /usr/bin/python3 CACHE FILEPATH "Python with pytest and libnbd")

file(GLOB scenarios CONFIGURE_DEPENDS test_*.py)
foreach(file ${scenarios})
  cmake_path(GET file STEM name)
  string(REGEX REPLACE "^test_" "" name ${name})
  add_test(NAME system.${name} COMMAND ${FARBLK_PYTHON} -B -m pytest -q ${file})
  set_tests_properties(system.${name} PROPERTIES LABELS "system;${name}" TIMEOUT 900 ENVIRONMENT
    "FARBLK_BIN=${PROJECT_BINARY_DIR}/bin;FARBLK_SANITIZE=${FARBLK_SANITIZE}")
endforeach()
