add_library(lockstep_cuda attention_plan.cpp)
target_link_libraries(lockstep_cuda PUBLIC lockstep_engine)
if(NOT LOCKSTEP_HAS_CUDA)
  target_sources(lockstep_cuda PRIVATE unavailable.cpp)
  return()
endif()

# The static runtime looks for the driver only when it is called, so the program starts anywhere.
add_library(lockstep_cuda_runtime runtime/cublas.cpp runtime/device.cpp runtime/uploader.cpp)
target_link_libraries(lockstep_cuda_runtime
  PUBLIC CUDA::cudart_static
  PRIVATE lockstep_common OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
set_source_files_properties(runtime/cublas.cpp PROPERTIES
  COMPILE_DEFINITIONS "LOCKSTEP_CUDA_LIBRARY_DIR=\"${CUDAToolkit_LIBRARY_DIR}\"")

lockstep_add_kernels(lockstep_cuda_kernels
  kernels/attention.cu kernels/attention_tensor_cores.cu kernels/rowwise.cu kernels/weights.cu)

target_sources(lockstep_cuda PRIVATE backend.cpp site_queue.cpp weight_store.cpp)
target_link_libraries(lockstep_cuda PRIVATE lockstep_cuda_kernels)
