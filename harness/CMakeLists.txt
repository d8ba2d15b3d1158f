lockstep_sources(sources products/*.cpp)
add_library(lockstep_products ${sources})
target_link_libraries(lockstep_products PUBLIC lockstep_reference PRIVATE OpenMP::OpenMP_CXX PkgConfig::OpenBLAS)
target_compile_options(lockstep_products PRIVATE ${LOCKSTEP_HOT_CODE} -fno-trapping-math)

# Only what a run spends its time in is fully optimised.
lockstep_sources(sources
  compare/drift.cpp findings/cell.cpp findings/detail.cpp numerics/*noise.cpp)
add_library(lockstep_vectorised OBJECT ${sources})
# So that a loop with a choice in it can be vectorised.
target_compile_options(lockstep_vectorised PRIVATE -fno-trapping-math)
lockstep_sources(sources
  causes/generators/*keys.cpp causes/generators/*sums.cpp causes/evidence.cpp causes/fitting.cpp language/sampl*.cpp
  compare/*.cpp conversion/*.cpp findings/*.cpp matching/probe.cpp numerics/*.cpp replay/*.cpp
  run/recorder.cpp run/runner.cpp run/substitute.cpp synth/*.cpp
  trace/aligned.cpp trace/array_file.cpp trace/dumped_tensor.cpp trace/hdf5*.cpp trace/*writer.cpp)
add_library(lockstep_harness ${sources})
lockstep_sources(sources replies/*.cpp)
add_library(lockstep_replies OBJECT ${sources})
target_compile_options(lockstep_replies PRIVATE -O2 -fno-trapping-math)
lockstep_sources(sources servers/*.cpp)
add_library(lockstep_servers OBJECT ${sources})
lockstep_sources(sources causes/*.cpp)
add_library(lockstep_explaining OBJECT ${sources})
lockstep_sources(sources commands/*.cpp inject/*.cpp judge/*.cpp language/*.cpp matching/*.cpp models/*.cpp options/*.cpp run/*.cpp trace/*.cpp)
add_library(lockstep_harness_cold OBJECT ${sources})
foreach(part lockstep_harness_cold lockstep_explaining lockstep_servers)
  target_compile_options(${part} PRIVATE ${LOCKSTEP_COLD_CODE})
endforeach()
set(parts lockstep_vectorised lockstep_harness_cold lockstep_explaining lockstep_replies lockstep_servers)
foreach(part ${parts})
  target_sources(lockstep_harness PRIVATE $<TARGET_OBJECTS:${part}>)
endforeach()
foreach(part lockstep_harness ${parts})
  target_link_libraries(${part}
    PUBLIC lockstep_avx lockstep_cublas lockstep_cuda lockstep_import lockstep_products lockstep_reports
    PRIVATE HDF5::HDF5 nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX PkgConfig::libcurl PkgConfig::xxHash
      tomlplusplus::tomlplusplus)
endforeach()

if(LOCKSTEP_HAS_CUDA)
  lockstep_add_kernels(lockstep_cublas_kernels cublas/dequantize.cu)
  add_library(lockstep_cublas cublas/products.cpp)
  target_link_libraries(lockstep_cublas PRIVATE lockstep_cublas_kernels)
else()
  add_library(lockstep_cublas cublas/unavailable.cpp)
endif()
target_link_libraries(lockstep_cublas PUBLIC lockstep_cuda lockstep_products)

lockstep_sources(sources cli/*.cpp)
add_library(lockstep_cli OBJECT ${sources})
target_link_libraries(lockstep_cli PUBLIC lockstep_harness PRIVATE CLI11::CLI11 OpenMP::OpenMP_CXX)
add_executable(lockstep)
target_link_libraries(lockstep PRIVATE lockstep_cli)

target_compile_options(lockstep_cli PRIVATE ${LOCKSTEP_COLD_CODE})
lockstep_compile_as_one(lockstep_cli lockstep_harness lockstep_products ${parts})
foreach(part lockstep_cli lockstep_harness_cold)
  target_compile_definitions(${part} PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
endforeach()

add_executable(lockstep::lockstep ALIAS lockstep)

add_library(lockstep_dump INTERFACE)
add_library(lockstep::dump ALIAS lockstep_dump)
set_target_properties(lockstep_dump PROPERTIES EXPORT_NAME dump)
target_include_directories(lockstep_dump INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/capture>)

add_subdirectory(testing)

configure_file(${PROJECT_SOURCE_DIR}/cmake/lockstep-llama.in ${PROJECT_BINARY_DIR}/lockstep-llama @ONLY)
