add_library(lockstep_products products/attention_blocks.cpp products/library.cpp products/screen.cpp)
target_link_libraries(lockstep_products PUBLIC lockstep_reference PRIVATE OpenMP::OpenMP_CXX PkgConfig::OpenBLAS)
target_compile_options(lockstep_products PRIVATE ${LOCKSTEP_HOT_CODE} -fno-trapping-math)

# The Python that the program runs becomes strings in it.
set(package ${CMAKE_CURRENT_SOURCE_DIR}/capture/python/lockstep)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${package} ${package}/describing/*.py ${package}/*_sites.py
  ${package}/patching.py ${package}/chat_templates.py ${package}/dump.py ${package}/replies.py
  ${package}/serving/*.py ${package}/recorders/sglang_dump.py ${package}/recorders/torch_taps.py)
foreach(source ${sources})
  file(READ ${package}/${source} text)
  string(APPEND PYTHON_SOURCES "{\"${source}\", R\"python(${text})python\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${package}/${source})
endforeach()
configure_file(support/python_sources.cpp.in python_sources.cpp @ONLY)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/python_sources.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

add_library(lockstep_harness
  changes/in_keys.cpp
  changes/in_sums.cpp
  changes/key_sums.cpp
  compare/compare.cpp
  compare/pairing.cpp
  compare/prompts.cpp
  compare/sampler.cpp
  compare/sampling.cpp
  conversion/chat.cpp
  conversion/chat_settings.cpp
  conversion/described.cpp
  conversion/diff_models.cpp
  conversion/folders.cpp
  conversion/gguf_layout.cpp
  conversion/gguf_settings.cpp
  conversion/gguf_tensors.cpp
  conversion/slips.cpp
  conversion/smoothing.cpp
  conversion/tensor_roles.cpp
  conversion/text_side.cpp
  conversion/values.cpp
  conversion/vocabulary.cpp
  conversion/weights.cpp
  diagnosis/evidence.cpp
  diagnosis/fitting.cpp
  findings/pattern.cpp
  findings/tally.cpp
  matching/probe.cpp
  numerics/f16_sum.cpp
  numerics/ggml_device.cpp
  numerics/grid.cpp
  numerics/llama_cpp.cpp
  numerics/quantising.cpp
  numerics/recurrent_noise.cpp
  numerics/rounding.cpp
  replay/choice_search.cpp
  replay/choices.cpp
  replay/drift_limits.cpp
  replay/op_replay.cpp
  replay/past.cpp
  replay/plan.cpp
  replay/pooling.cpp
  replay/power.cpp
  replay/recomputer.cpp
  replay/replay.cpp
  replay/responses.cpp
  replay/rounded_rows.cpp
  replay/second_opinion.cpp
  replay/site_replay.cpp
  replay/span.cpp
  run/bench.cpp
  run/job.cpp
  run/recorder.cpp
  run/runner.cpp
  run/substitute.cpp
  support/checksum.cpp
  support/files.cpp
  support/progress.cpp
  synth/gguf_writer.cpp
  synth/hf_writer.cpp
  synth/quantize.cpp
  synth/random_model.cpp
  synth/vocabulary.cpp
  trace/aligned.cpp
  trace/array_file.cpp
  trace/dump_folder.cpp
  trace/dump_writer.cpp
  trace/dumped_tensor.cpp
  trace/hdf5.cpp
  trace/hdf5_heap.cpp
  trace/hdf5_reader.cpp
  trace/identity.cpp
  trace/npy_writer.cpp
  trace/writer.cpp)
add_library(lockstep_vectorised OBJECT
  compare/drift.cpp
  findings/cell.cpp
  findings/detail.cpp
  numerics/attention_noise.cpp
  numerics/noise.cpp
  numerics/product_noise.cpp
  numerics/program_noise.cpp
  numerics/row_noise.cpp)
# So that a loop with a choice in it can be vectorised.
target_compile_options(lockstep_vectorised PRIVATE -fno-trapping-math)
add_library(lockstep_harness_cold OBJECT
  commands/advice.cpp
  commands/bisect/bisect.cpp
  commands/bisect/shrink.cpp
  commands/bisect/sweep.cpp
  commands/cache_cost.cpp
  commands/check.cpp
  commands/conclude.cpp
  commands/diff.cpp
  commands/gate/case_runner.cpp
  commands/gate/gate.cpp
  commands/gate/manifest.cpp
  commands/golden.cpp
  commands/invariants.cpp
  commands/moved_modules.cpp
  commands/obligations.cpp
  commands/options.cpp
  commands/provenance.cpp
  commands/repro.cpp
  commands/shard.cpp
  commands/verify.cpp
  faults/faults.cpp
  faults/in_attention.cpp
  faults/in_cache.cpp
  faults/in_feeding.cpp
  faults/in_formats.cpp
  faults/in_general.cpp
  faults/in_precision.cpp
  faults/in_products.cpp
  faults/in_quantising.cpp
  faults/in_rope.cpp
  faults/in_routing.cpp
  faults/in_row_ops.cpp
  faults/injection.cpp
  findings/ledger.cpp
  matching/match.cpp
  matching/names.cpp
  matching/walk.cpp
  models/any_model.cpp
  models/converted_weights.cpp
  models/described_folder.cpp
  models/describer.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/python_sources.cpp
  models/listed_gguf.cpp
  models/overrides.cpp
  models/own_code.cpp
  models/row_finder.cpp
  numerics/numerics.cpp
  replay/expert_blame.cpp
  replay/gains.cpp
  replay/rank_nodes.cpp
  replay/trial.cpp
  replay/weight_grid.cpp
  run/backend_choice.cpp
  run/effect.cpp
  run/external.cpp
  run/open_trace.cpp
  run/pair_up.cpp
  run/record.cpp
  support/child.cpp
  support/python.cpp
  trace/dump_files.cpp
  trace/dump_shape.cpp
  trace/filter.cpp
  trace/site_map.cpp
  trace/continued.cpp
  trace/ranks.cpp
  trace/sampled.cpp
  trace/seal.cpp
  trace/trace.cpp)
add_library(lockstep_explaining OBJECT
  changes/change.cpp
  changes/functions.cpp
  changes/in_attention.cpp
  changes/in_inputs.cpp
  changes/in_intermediates.cpp
  changes/in_order.cpp
  changes/in_result.cpp
  changes/in_rounding.cpp
  changes/in_settings.cpp
  changes/in_state.cpp
  changes/in_steps.cpp
  changes/in_weights.cpp
  changes/key_rule.cpp
  changes/listed.cpp
  changes/orders.cpp
  changes/program_edit.cpp
  changes/row_moves.cpp
  changes/token_tracking.cpp
  diagnosis/budget.cpp
  diagnosis/causes.cpp
  diagnosis/diagnoser.cpp
  diagnosis/hypothesis.cpp
  diagnosis/inquiry.cpp
  diagnosis/ranking.cpp
  diagnosis/scene.cpp
  diagnosis/scope.cpp
  diagnosis/search.cpp)
foreach(part lockstep_harness_cold lockstep_explaining)
  target_compile_options(${part} PRIVATE ${LOCKSTEP_COLD_CODE})
endforeach()
set(parts lockstep_vectorised lockstep_harness_cold lockstep_explaining)
foreach(part ${parts})
  target_sources(lockstep_harness PRIVATE $<TARGET_OBJECTS:${part}>)
endforeach()
foreach(part lockstep_harness ${parts})
  target_link_libraries(${part}
    PUBLIC lockstep_avx lockstep_cublas lockstep_cuda lockstep_import lockstep_products lockstep_reports
    PRIVATE HDF5::HDF5 nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX PkgConfig::xxHash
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

add_library(lockstep_cli OBJECT
  cli/arguments.cpp
  cli/describe_command.cpp
  cli/export_command.cpp
  cli/faults_command.cpp
  cli/gate_commands.cpp
  cli/given_trace.cpp
  cli/judge_commands.cpp
  cli/main.cpp
  cli/make_model_command.cpp
  cli/output.cpp
  cli/protect.cpp
  cli/resolve.cpp
  cli/run_commands.cpp
  cli/shard_choice.cpp
  cli/show_command.cpp)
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
