# A real qemu on a vhost-user socket. Its guest has no libraries, which rules out a sanitizer.
if(NOT FARBLK_SANITIZE)
  add_executable(vm_writer writer.cc)
  target_compile_options(vm_writer PRIVATE -O2) # It runs on an emulated CPU.
  target_link_libraries(vm_writer PRIVATE Threads::Threads -static)

  add_test(NAME guest.qemu_on_vhost
    COMMAND ${FARBLK_PYTHON} -B -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/test_qemu.py)
  set_tests_properties(guest.qemu_on_vhost PROPERTIES LABELS guest RUN_SERIAL TRUE TIMEOUT 900
    ENVIRONMENT "FARBLK_BIN=${PROJECT_BINARY_DIR}/bin;PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/system")
endif()
