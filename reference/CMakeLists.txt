add_library(lockstep_reference
  codecs/cache_rounding.cpp
  codecs/dequantize.cpp
  families/decoder.cpp
  families/rope_frequencies.cpp
  graph/session.cpp
  ops/op.cpp
  ops/products.cpp
  tensor/timeline.cpp)
target_link_libraries(lockstep_reference PUBLIC lockstep_model PRIVATE OpenMP::OpenMP_CXX)
target_compile_options(lockstep_reference PRIVATE ${LOCKSTEP_HOT_CODE})
