cmake_minimum_required(VERSION 3.22)
# FindHDF5 needs C.
project(Lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(LOCKSTEP_FUZZ "Also build lockstep_fuzzer; needs Clang" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# The libraries also go into a shared one.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this it would not cache a file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE_PROGRAM})
endif()

find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(tomlplusplus REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxHash REQUIRED IMPORTED_TARGET libxxhash)

include(cmake/cuda.cmake)

add_library(lockstep_flags INTERFACE)
target_include_directories(lockstep_flags INTERFACE ${PROJECT_SOURCE_DIR})
# Without contraction, the reference and seeded models give the same bits on every CPU.
target_compile_options(lockstep_flags INTERFACE
  -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno -fno-semantic-interposition
  $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)
if(LOCKSTEP_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(lockstep_flags INTERFACE ${sanitizers})
  target_link_options(lockstep_flags INTERFACE ${sanitizers})
  target_compile_definitions(lockstep_flags INTERFACE _GLIBCXX_ASSERTIONS)
endif()
if(LOCKSTEP_FUZZ)
  target_compile_options(lockstep_flags INTERFACE -fsanitize=fuzzer-no-link)
endif()
add_library(lockstep_common INTERFACE)
target_link_libraries(lockstep_common INTERFACE lockstep_flags fmt::fmt)

# For code that no run spends its time in. It builds in two thirds of the time.
set(LOCKSTEP_COLD_CODE $<$<CONFIG:Release>:-O1>)

function(lockstep_precompile target)
  target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/library_headers.hpp ${ARGN})
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
endfunction()

add_subdirectory(engine)
add_subdirectory(cuda)
add_subdirectory(reference)
add_subdirectory(reports)
add_subdirectory(harness)

include(cmake/LockstepGate.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
