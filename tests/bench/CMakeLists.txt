# The benchmark compiles this by itself. Building it here has it checked like all other code.
add_library(slow_fsync MODULE slow_fsync.cc)
