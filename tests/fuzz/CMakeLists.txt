add_library(fuzz_targets STATIC wire_targets.cc text_targets.cc vhost_targets.cc nvme_targets.cc)
target_link_libraries(fuzz_targets PUBLIC farblk_daemon farblk_client)

add_executable(fuzz_replay_test replay_test.cc)
target_link_libraries(fuzz_replay_test PRIVATE fuzz_targets GTest::gtest_main)
add_test(NAME fuzz.replay COMMAND fuzz_replay_test)

# Linking it takes clang's libFuzzer, so only `make fuzz` does that.
add_library(fuzz_entry OBJECT entry.cc)
target_link_libraries(fuzz_entry PUBLIC fuzz_targets)
if(FARBLK_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_entry)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
