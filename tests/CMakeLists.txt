find_package(GTest)
if(NOT GTest_FOUND)
  message(STATUS "GoogleTest was not found, so the tests are not built")
  return()
endif()
include(GoogleTest)

add_library(lockstep_fuzz_targets fuzz/quantised.cpp fuzz/targets.cpp)
target_link_libraries(lockstep_fuzz_targets PUBLIC lockstep_harness PRIVATE HDF5::HDF5)
target_compile_options(lockstep_fuzz_targets PRIVATE ${LOCKSTEP_COLD_CODE})
if(LOCKSTEP_FUZZ)
  add_executable(lockstep_fuzzer fuzz/fuzzer.cpp)
  target_link_libraries(lockstep_fuzzer PRIVATE lockstep_fuzz_targets -fsanitize=fuzzer)
endif()

lockstep_sources(apart cuda/blocks_test.cpp cuda/on_cpu/*.cpp engine/allocation_test.cpp)
lockstep_sources(sources *_test.cpp)
add_library(lockstep_test_cases OBJECT ${sources})
target_link_libraries(lockstep_test_cases PUBLIC lockstep_fuzz_targets lockstep::testing GTest::gtest_main)
if(LOCKSTEP_HAS_CUDA)
  target_sources(lockstep_test_cases PRIVATE cuda/blocks_test.cpp)
  target_link_libraries(lockstep_test_cases PRIVATE CUDA::cudart_static)
endif()
target_compile_definitions(lockstep_test_cases PRIVATE LOCKSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
lockstep_compile_as_one(lockstep_test_cases)
add_executable(lockstep_tests)
target_link_libraries(lockstep_tests PRIVATE lockstep_test_cases)

target_compile_options(lockstep_test_cases PRIVATE ${LOCKSTEP_COLD_CODE})  # halves the time that they take to build
gtest_discover_tests(lockstep_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

# This one replaces glibc's malloc, so it is a program of its own.
include(CheckFunctionExists)
check_function_exists(__libc_malloc LOCKSTEP_HAS_GLIBC)
if(LOCKSTEP_HAS_GLIBC)
  add_executable(lockstep_allocation_tests engine/allocation_test.cpp)
  target_link_libraries(lockstep_allocation_tests PRIVATE lockstep_harness GTest::gtest_main)
  target_compile_options(lockstep_allocation_tests PRIVATE ${LOCKSTEP_COLD_CODE})
  gtest_discover_tests(lockstep_allocation_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endif()

add_subdirectory(cuda/on_cpu)

# For LD_PRELOAD.
add_library(wrong_blas MODULE support/wrong_blas.cpp)
target_link_libraries(wrong_blas PRIVATE lockstep_flags ${CMAKE_DL_LIBS})
target_include_directories(wrong_blas PRIVATE ${OpenBLAS_INCLUDE_DIRS})
set_target_properties(wrong_blas PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

lockstep_add_gate(gate MANIFEST ../goldens/gate.toml SHARDS 2)

add_executable(tiny_engine ../examples/tiny_engine.c)
target_link_libraries(tiny_engine PRIVATE lockstep::dump lockstep_flags m)
