# The tests compile these a second time, to run them on a CPU.
file(GLOB LOCKSTEP_CUDA_KERNELS CONFIGURE_DEPENDS kernels/*.cu)
set(runtime runtime/cublas.cpp runtime/device.cpp runtime/uploader.cpp)
set(backend backend.cpp site_queue.cpp weight_store.cpp)
list(TRANSFORM runtime PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM backend PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(LOCKSTEP_CUDA_KERNELS ${LOCKSTEP_CUDA_KERNELS} PARENT_SCOPE)
set(LOCKSTEP_CUDA_HOST_CODE ${runtime} ${backend} PARENT_SCOPE)

add_library(lockstep_cuda attention_plan.cpp)
target_link_libraries(lockstep_cuda PUBLIC lockstep_engine)
if(NOT LOCKSTEP_HAS_CUDA)
  target_sources(lockstep_cuda PRIVATE unavailable.cpp)
  return()
endif()

# The static runtime looks for the driver only when it is called, so the program starts anywhere.
add_library(lockstep_cuda_runtime ${runtime})
target_link_libraries(lockstep_cuda_runtime
  PUBLIC CUDA::cudart_static
  PRIVATE lockstep_common OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
set_source_files_properties(runtime/cublas.cpp PROPERTIES
  COMPILE_DEFINITIONS "LOCKSTEP_CUDA_LIBRARY_DIR=\"${CUDAToolkit_LIBRARY_DIR}\"")

lockstep_add_kernels(lockstep_cuda_kernels ${LOCKSTEP_CUDA_KERNELS})

target_sources(lockstep_cuda PRIVATE ${backend})
target_link_libraries(lockstep_cuda PRIVATE lockstep_cuda_kernels)
