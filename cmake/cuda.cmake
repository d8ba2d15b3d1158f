# Enables CUDA if a usable nvcc is found, and sets LOCKSTEP_HAS_CUDA.
option(LOCKSTEP_CUDA "Build the CUDA backend where nvcc is found" ON)
# Code for sm_80 also runs on sm_86 to sm_89. Later GPUs compile the PTX.
set(LOCKSTEP_CUDA_ARCHITECTURES "75-real;80-real;90" CACHE STRING "GPUs to compile for; 90 alone is quicker")

set(LOCKSTEP_HAS_CUDA OFF)
if(NOT LOCKSTEP_CUDA)
  return()
endif()
find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND AND NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
include(CheckLanguage)
if(CUDAToolkit_FOUND)
  check_language(CUDA)
endif()
if(NOT CUDAToolkit_FOUND OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No working nvcc of CUDA 12 or later was found, so the cuda backend is not built")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES ${LOCKSTEP_CUDA_ARCHITECTURES})
enable_language(CUDA)
# CMake knows this flag only from 3.25.2 on.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
if(CCACHE_PROGRAM AND NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
endif()
set(LOCKSTEP_HAS_CUDA ON)

# Kernels are libraries of their own: nvcc takes other flags, and cannot compile fmt.
function(lockstep_add_kernels target)
  add_library(${target} STATIC ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  # Without contraction, the cache's rounding can be reproduced exactly.
  target_compile_options(${target} PRIVATE -fmad=false -Xcompiler=-Wall,-Wextra
    $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror=all-warnings>)
  target_link_libraries(${target} PUBLIC lockstep_cuda_runtime)
endfunction()
