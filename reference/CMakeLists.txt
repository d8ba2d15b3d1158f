add_library(lockstep_reference
  codecs/assembled_weight.cpp
  codecs/cache_rounding.cpp
  codecs/codebooks.cpp
  codecs/dequantize.cpp
  codecs/elements.cpp
  codecs/scaled_levels.cpp
  codecs/scheme.cpp
  codecs/scheme_rounding.cpp
  codecs/table_values.cpp
  families/rope_frequencies.cpp
  graph/session.cpp
  ops/as_program.cpp
  ops/op.cpp
  ops/products.cpp
  ops/programs.cpp
  programs/machine.cpp
  programs/primitives.cpp
  programs/program.cpp
  programs/sketch.cpp
  tensor/timeline.cpp)
target_link_libraries(lockstep_reference PUBLIC lockstep_model PRIVATE OpenMP::OpenMP_CXX)
target_compile_options(lockstep_reference PRIVATE ${LOCKSTEP_HOT_CODE})
lockstep_compile_as_one(lockstep_reference)
# So that a loop with a choice in it can be vectorised.
set_source_files_properties(codecs/scheme_rounding.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

add_library(lockstep_formats
  formats/adapter.cpp
  formats/bitsandbytes.cpp
  formats/checkpoint.cpp
  formats/compressed_tensors.cpp
  formats/floats.cpp
  formats/gptq.cpp
  formats/mlx.cpp
  formats/modelopt.cpp
  formats/parts.cpp)
target_link_libraries(lockstep_formats PUBLIC lockstep_reference PRIVATE nlohmann_json::nlohmann_json)
lockstep_compile_as_one(lockstep_formats)

add_library(lockstep_import
  families/decoder.cpp
  families/weights.cpp
  import/description.cpp
  import/ggml/attention_rules.cpp
  import/ggml/importer.cpp
  import/ggml/listing.cpp
  import/ggml/row_rules.cpp
  import/ggml/state_rules.cpp
  import/ggml/stated_settings.cpp
  import/ggml/weighted_rules.cpp
  import/node_reader.cpp
  import/program_reader.cpp)
target_link_libraries(lockstep_import PUBLIC lockstep_formats PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(lockstep_import PRIVATE ${LOCKSTEP_COLD_CODE})
lockstep_compile_as_one(lockstep_import)
