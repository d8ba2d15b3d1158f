add_library(lockstep_harness
  bisect/bisect.cpp
  bisect/shrink.cpp
  conversion/diff_models.cpp
  conversion/vocabulary.cpp
  conversion/weights.cpp
  diagnosis/causes.cpp
  diagnosis/diagnoser.cpp
  diagnosis/evidence.cpp
  diagnosis/fitting.cpp
  diagnosis/inquiry.cpp
  diagnosis/repro.cpp
  diagnosis/scene.cpp
  faults/faults.cpp
  faults/in_attention.cpp
  faults/in_cache.cpp
  faults/in_feeding.cpp
  faults/in_precision.cpp
  faults/in_products.cpp
  faults/in_rope.cpp
  faults/in_row_ops.cpp
  faults/injection.cpp
  faults/trial.cpp
  gate/case_runner.cpp
  gate/gate.cpp
  gate/manifest.cpp
  golden/drift_limits.cpp
  golden/golden.cpp
  judge/attention_noise.cpp
  judge/cache_cost.cpp
  judge/cell.cpp
  judge/check.cpp
  judge/compare.cpp
  judge/conclude.cpp
  judge/detail.cpp
  judge/diff.cpp
  judge/drift.cpp
  judge/invariants.cpp
  judge/noise.cpp
  judge/op_replay.cpp
  judge/options.cpp
  judge/pairing.cpp
  judge/pattern.cpp
  judge/recomputer.cpp
  judge/replay.cpp
  judge/rounded_rows.cpp
  judge/rounding.cpp
  judge/sampling.cpp
  judge/span.cpp
  judge/tally.cpp
  judge/verify.cpp
  run/bench.cpp
  run/effect.cpp
  run/external.cpp
  run/job.cpp
  run/record.cpp
  run/recorder.cpp
  run/runner.cpp
  run/substitute.cpp
  support/checksum.cpp
  support/files.cpp
  support/grid.cpp
  support/progress.cpp
  synth/gguf_writer.cpp
  synth/hf_writer.cpp
  synth/quantize.cpp
  synth/random_model.cpp
  synth/vocabulary.cpp
  trace/aligned.cpp
  trace/array_file.cpp
  trace/dump_folder.cpp
  trace/dump_shape.cpp
  trace/dump_writer.cpp
  trace/filter.cpp
  trace/hdf5.cpp
  trace/hdf5_reader.cpp
  trace/identity.cpp
  trace/npy_writer.cpp
  trace/numerics.cpp
  trace/trace.cpp
  trace/writer.cpp)
target_link_libraries(lockstep_harness
  PUBLIC lockstep_avx lockstep_cuda lockstep_reference lockstep_reports
  PRIVATE HDF5::HDF5 nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX PkgConfig::xxHash
    tomlplusplus::tomlplusplus)

if(LOCKSTEP_HAS_CUDA)
  lockstep_add_kernels(lockstep_cublas_kernels cublas/dequantize.cu)
  target_sources(lockstep_harness PRIVATE cublas/products.cpp)
  target_link_libraries(lockstep_harness PRIVATE lockstep_cublas_kernels)
else()
  target_sources(lockstep_harness PRIVATE cublas/unavailable.cpp)
endif()

add_executable(lockstep
  cli/arguments.cpp
  cli/export_command.cpp
  cli/faults_command.cpp
  cli/gate_commands.cpp
  cli/judge_commands.cpp
  cli/main.cpp
  cli/make_model_command.cpp
  cli/output.cpp
  cli/resolve.cpp
  cli/run_commands.cpp
  cli/show_command.cpp)
target_link_libraries(lockstep PRIVATE lockstep_harness CLI11::CLI11 OpenMP::OpenMP_CXX)

target_compile_options(lockstep PRIVATE ${LOCKSTEP_COLD_CODE})
get_target_property(cold_sources lockstep_harness SOURCES)
list(FILTER cold_sources INCLUDE REGEX "^(bisect|faults|gate)/|/(causes|check|conclude|diagnoser|diff|dump_shape|effect|external|filter|golden|inquiry|invariants|numerics|record|repro|scene|trace|verify)\\.cpp$")
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS ${LOCKSTEP_COLD_CODE})
lockstep_precompile(lockstep_harness)
lockstep_precompile(lockstep)

add_executable(lockstep::lockstep ALIAS lockstep)

add_library(lockstep_dump INTERFACE)
add_library(lockstep::dump ALIAS lockstep_dump)
set_target_properties(lockstep_dump PROPERTIES EXPORT_NAME dump)
target_include_directories(lockstep_dump INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/capture>)

add_subdirectory(capture/llama_cpp)
add_subdirectory(testing)

set_source_files_properties(cli/arguments.cpp run/record.cpp PROPERTIES
  COMPILE_DEFINITIONS "LOCKSTEP_VERSION=\"${PROJECT_VERSION}\"")
# So that a loop with a choice in it can be vectorised.
set_source_files_properties(judge/attention_noise.cpp judge/cell.cpp judge/drift.cpp judge/noise.cpp PROPERTIES
  COMPILE_OPTIONS -fno-trapping-math SKIP_PRECOMPILE_HEADERS ON)
