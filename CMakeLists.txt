cmake_minimum_required(VERSION 3.22)
project(farblk VERSION 0.7.0 LANGUAGES CXX)

option(FARBLK_TESTS "Build the tests" ON)
option(FARBLK_WERROR "Fail the build at any warning: for developers and CI" OFF)
set(FARBLK_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

set(CMAKE_UNITY_BUILD_BATCH_SIZE 12 CACHE STRING "Sources compiled as one in a unity build")

include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(FARBLK_WERROR)
  add_compile_options(-Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict) # g++ 12 reports it falsely inside std::string.
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_UNITY_BUILD)
  add_compile_options(-Wno-subobject-linkage) # It takes the included sources for headers.
endif()
if(FARBLK_SANITIZE)
  add_compile_options(-fsanitize=${FARBLK_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # This check opens a pipe, and so raises a false alarm in a process that is out of descriptors.
  add_compile_options(-fno-sanitize=vptr)
  add_link_options(-fsanitize=${FARBLK_SANITIZE})
endif()
if(CMAKE_BUILD_TYPE MATCHES "^Rel")
  # The hardening that Debian asks for, so that what is tested and measured is what is packaged.
  add_compile_options(-U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -fstack-protector-strong
    -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
  add_link_options(-Wl,-z,relro,-z,now)
endif()
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

# A static library of every source in the current folder and below, except a program's main.cc
# and what is loaded on demand.
function(farblk_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$|/module/[^/]+$")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

foreach(folder core block protocol transport nbd nvme ublk vhost storage sysfs-like-config metrics
    daemon client)
  add_subdirectory(${folder})
endforeach()

add_subdirectory(packaging)

if(FARBLK_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
