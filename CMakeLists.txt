cmake_minimum_required(VERSION 3.22)
# FindHDF5 needs C.
project(Lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(LOCKSTEP_FUZZ "Also build lockstep_fuzzer; needs Clang" OFF)
option(LOCKSTEP_UNITY "Compile each library as one file: quicker from scratch, slower after an edit" ON)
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
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
endif()

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

add_library(lockstep_flags INTERFACE)
target_include_directories(lockstep_flags INTERFACE ${PROJECT_SOURCE_DIR})
# Without contraction, the reference and seeded models give the same bits on every CPU.
target_compile_options(lockstep_flags INTERFACE
  -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno
  $<$<NOT:$<PLATFORM_ID:Darwin>>:-fno-semantic-interposition>
  # Clang faults libstdc++ 12, and the loops that it cannot vectorise under a sanitizer.
  $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-deprecated-declarations -Wno-pass-failed>
  # On ARM, GCC notes how its old versions passed some arguments.
  $<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>
  $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)
if(LOCKSTEP_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(lockstep_flags INTERFACE ${sanitizers})
  target_link_options(lockstep_flags INTERFACE ${sanitizers})
  target_compile_definitions(lockstep_flags INTERFACE _GLIBCXX_ASSERTIONS LOCKSTEP_SANITIZE)
endif()
if(LOCKSTEP_FUZZ)
  target_compile_options(lockstep_flags INTERFACE -fsanitize=fuzzer-no-link)
endif()
add_library(lockstep_common INTERFACE)
target_link_libraries(lockstep_common INTERFACE lockstep_flags fmt::fmt)

# For code that no run spends its time in. It builds in two thirds of the time.
set(LOCKSTEP_COLD_CODE $<$<CONFIG:Release>:-O1>)
if(NOT PROJECT_IS_TOP_LEVEL)
  # The other project's build type is for its own code. Unoptimised, judging is many times slower.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O3>)
  set(LOCKSTEP_COLD_CODE -O1)
endif()
# For arithmetic, which would take minutes to test with sanitizers and no optimisation.
set(LOCKSTEP_HOT_CODE $<$<AND:$<BOOL:${LOCKSTEP_SANITIZE}>,$<CONFIG:Debug>>:-O1>)

# Most of a file's time goes to the templates of libraries, so a target's files are compiled as one.
# Their private names must therefore differ. A file with options of its own stays apart.
function(lockstep_compile_as_one)
  set_target_properties(${ARGN} PROPERTIES UNITY_BUILD ${LOCKSTEP_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# Sets `result` to the files that match, also in the folders below, and that no other call has taken.
# So a new file needs no entry here.
function(lockstep_sources result)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${ARGN})
  list(REMOVE_ITEM found ${sources_taken})
  set(${result} ${found} PARENT_SCOPE)
  set(sources_taken ${sources_taken} ${found} PARENT_SCOPE)
endfunction()

add_subdirectory(base)
add_subdirectory(model)
add_subdirectory(engine)
add_subdirectory(cuda)
add_subdirectory(reference)
add_subdirectory(reports)
add_subdirectory(harness)

include(cmake/LockstepGate.cmake)
if(SKBUILD)
  include(cmake/wheel.cmake)
elseif(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
