add_library(lockstep_reference
  codecs/assembled_weight.cpp
  codecs/cache_rounding.cpp
  codecs/dequantize.cpp
  families/decoder.cpp
  families/rope_frequencies.cpp
  graph/session.cpp
  ops/op.cpp
  ops/products.cpp
  ops/programs.cpp
  programs/machine.cpp
  programs/primitives.cpp
  programs/program.cpp
  tensor/timeline.cpp)
target_link_libraries(lockstep_reference PUBLIC lockstep_model PRIVATE OpenMP::OpenMP_CXX)
target_compile_options(lockstep_reference PRIVATE ${LOCKSTEP_HOT_CODE})

add_library(lockstep_import
  import/description.cpp
  import/ggml/attention_rules.cpp
  import/ggml/importer.cpp
  import/ggml/listing.cpp
  import/ggml/row_rules.cpp
  import/ggml/sketch.cpp
  import/ggml/state_rules.cpp
  import/ggml/weighted_rules.cpp
  import/node_reader.cpp
  import/program_reader.cpp)
target_link_libraries(lockstep_import PUBLIC lockstep_reference PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(lockstep_import PRIVATE ${LOCKSTEP_COLD_CODE})
lockstep_compile_as_one(lockstep_import)
