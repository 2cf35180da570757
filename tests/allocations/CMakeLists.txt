add_library(allocation_counter MODULE counter.cc)
