add_library(lockstep_harness
  conversion/diff_models.cpp
  conversion/vocabulary.cpp
  conversion/weights.cpp
  diagnosis/evidence.cpp
  diagnosis/fitting.cpp
  golden/drift_limits.cpp
  judge/attention_noise.cpp
  judge/cache_cost.cpp
  judge/cell.cpp
  judge/compare.cpp
  judge/detail.cpp
  judge/drift.cpp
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
  run/bench.cpp
  run/job.cpp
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
  trace/dump_writer.cpp
  trace/hdf5.cpp
  trace/hdf5_heap.cpp
  trace/hdf5_reader.cpp
  trace/identity.cpp
  trace/npy_writer.cpp
  trace/writer.cpp)
add_library(lockstep_harness_cold OBJECT
  bisect/bisect.cpp
  bisect/shrink.cpp
  bisect/sweep.cpp
  diagnosis/causes.cpp
  diagnosis/diagnoser.cpp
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
  golden/golden.cpp
  judge/advice.cpp
  judge/check.cpp
  judge/conclude.cpp
  judge/coverage.cpp
  judge/diff.cpp
  judge/invariants.cpp
  judge/verify.cpp
  run/backend_choice.cpp
  run/effect.cpp
  run/external.cpp
  run/record.cpp
  trace/dump_shape.cpp
  trace/filter.cpp
  trace/numerics.cpp
  trace/trace.cpp)
target_compile_options(lockstep_harness_cold PRIVATE ${LOCKSTEP_COLD_CODE})
target_sources(lockstep_harness PRIVATE $<TARGET_OBJECTS:lockstep_harness_cold>)
foreach(part lockstep_harness lockstep_harness_cold)
  target_link_libraries(${part}
    PUBLIC lockstep_avx lockstep_cublas lockstep_cuda lockstep_reference lockstep_reports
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
target_link_libraries(lockstep_cublas PUBLIC lockstep_cuda lockstep_reference)

add_library(lockstep_cli OBJECT
  cli/arguments.cpp
  cli/export_command.cpp
  cli/faults_command.cpp
  cli/gate_commands.cpp
  cli/judge_commands.cpp
  cli/main.cpp
  cli/make_model_command.cpp
  cli/output.cpp
  cli/protect.cpp
  cli/resolve.cpp
  cli/run_commands.cpp
  cli/show_command.cpp)
target_link_libraries(lockstep_cli PUBLIC lockstep_harness PRIVATE CLI11::CLI11 OpenMP::OpenMP_CXX)
add_executable(lockstep)
target_link_libraries(lockstep PRIVATE lockstep_cli)

target_compile_options(lockstep_cli PRIVATE ${LOCKSTEP_COLD_CODE})
lockstep_compile_as_one(lockstep_cli lockstep_harness lockstep_harness_cold)
foreach(part lockstep_cli lockstep_harness_cold)
  target_compile_definitions(${part} PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
endforeach()

add_executable(lockstep::lockstep ALIAS lockstep)

add_library(lockstep_dump INTERFACE)
add_library(lockstep::dump ALIAS lockstep_dump)
set_target_properties(lockstep_dump PROPERTIES EXPORT_NAME dump)
target_include_directories(lockstep_dump INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/capture>)

add_subdirectory(capture/llama_cpp)
add_subdirectory(testing)

# So that a loop with a choice in it can be vectorised.
set_source_files_properties(judge/attention_noise.cpp judge/cell.cpp judge/drift.cpp judge/noise.cpp PROPERTIES
  COMPILE_OPTIONS -fno-trapping-math)
