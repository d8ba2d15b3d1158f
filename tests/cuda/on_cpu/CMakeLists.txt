# The CUDA backend's own source, run on the CPU. It needs Boost.Context and no CUDA.
# Each thread runs until it must wait, which exposes a missing barrier. Fresh memory holds NaN, a
# stream works only when the host waits for it, and a call that breaks CUDA's rules is refused.
find_package(Boost CONFIG QUIET COMPONENTS context)
if(NOT Boost_FOUND)
  message(STATUS "Boost.Context was not found, so the CUDA kernels are not tested on the CPU")
  add_test(NAME cuda-on-cpu COMMAND ${CMAKE_COMMAND} -E echo "needs Boost.Context")
  set_tests_properties(cuda-on-cpu PROPERTIES LABELS cuda-on-cpu SKIP_REGULAR_EXPRESSION needs)
  return()
endif()

# The runtime and cuBLAS in one, under the name by which the backend loads cuBLAS.
add_library(cuda_on_cpu SHARED card.cpp cublas.cpp memory.cpp runtime.cpp tensor_cores.cpp threads.cpp)
set_target_properties(cuda_on_cpu PROPERTIES OUTPUT_NAME cublas SOVERSION 0)
target_include_directories(cuda_on_cpu BEFORE PUBLIC include)
target_link_libraries(cuda_on_cpu PRIVATE lockstep_engine lockstep_reference Boost::context)
lockstep_compile_as_one(cuda_on_cpu)
# AddressSanitizer cannot follow Boost's own switches of stack.
set_source_files_properties(threads.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

# A program that links these objects takes nothing of the same name from Lockstep's libraries.
set(kernels ${LOCKSTEP_CUDA_KERNELS} ${PROJECT_SOURCE_DIR}/harness/cublas/dequantize.cu)
add_library(lockstep_on_cpu OBJECT
  ${kernels} ${LOCKSTEP_CUDA_HOST_CODE} ${PROJECT_SOURCE_DIR}/harness/cublas/products.cpp)
target_include_directories(lockstep_on_cpu BEFORE PRIVATE include)
target_link_libraries(lockstep_on_cpu
  PUBLIC cuda_on_cpu lockstep_harness PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_compile_definitions(lockstep_on_cpu PRIVATE LOCKSTEP_CUDA_LIBRARY_DIR="")
lockstep_compile_as_one(lockstep_on_cpu)
# As nvcc does for device code.
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX
  COMPILE_DEFINITIONS "__CUDACC__;__CUDA_ARCH__=900"
  COMPILE_OPTIONS "-include;cuda_runtime.h;-fno-strict-aliasing;-Wno-unknown-pragmas")
foreach(target cuda_on_cpu lockstep_on_cpu)
  target_compile_options(${target} PRIVATE ${LOCKSTEP_HOT_CODE} $<$<CONFIG:Release>:-O2>)
endforeach()

add_executable(lockstep_cuda_on_cpu)
target_link_libraries(lockstep_cuda_on_cpu PRIVATE lockstep_on_cpu lockstep_cli)

add_executable(lockstep_cuda_on_cpu_tests on_cpu_test.cpp)
target_include_directories(lockstep_cuda_on_cpu_tests BEFORE PRIVATE include)
target_compile_options(lockstep_cuda_on_cpu_tests PRIVATE ${LOCKSTEP_COLD_CODE})
target_link_libraries(lockstep_cuda_on_cpu_tests PRIVATE lockstep_on_cpu lockstep_test_cases)

function(run_on_cpu name setting)
  list(JOIN ARGN ":" filter)
  gtest_discover_tests(lockstep_cuda_on_cpu_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    TEST_PREFIX ${name}/ TEST_FILTER ${filter} PROPERTIES LABELS cuda-on-cpu ENVIRONMENT ${setting})
endfunction()

# The whole runs that are left out here take minutes. To run them too, give
# lockstep_cuda_on_cpu_tests --gtest_filter='*cuda*:*Cuda*'.
set(quick *Kernel*/cuda *AttendsWithinItsBuffers* Cuda.Cublas* Cuda.TooLittle* *PlacesAPlantedFault/*)
run_on_cpu(backward CUDA_ON_CPU_ORDER=backward ${quick} CudaOnCpu.*)
if(NOT LOCKSTEP_SANITIZE)
  run_on_cpu(forward CUDA_ON_CPU_ORDER=forward ${quick} Cuda.Sites* *InStories/* *AnyHeadSize/f32
    *AnyHeadSize/bf16 *AnyCache/f16 *AllHoldWithoutABug/cuda)
  run_on_cpu(turing CUDA_ON_CPU_CARD=turing *AttendsWithinItsBuffers/f16 *Kernel.Attention/cuda)
endif()
