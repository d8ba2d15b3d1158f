add_library(lockstep_reference
  attention_blocks.cpp cache_rounding.cpp dequantize.cpp graph.cpp ops.cpp products.cpp rope.cpp session.cpp timeline.cpp)
target_link_libraries(lockstep_reference
  PUBLIC lockstep_model
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::OpenBLAS)
