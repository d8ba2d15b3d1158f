add_library(lockstep_engine forward.cpp kv_cache.cpp rope.cpp session.cpp workspace.cpp)
target_link_libraries(lockstep_engine PUBLIC lockstep_model)
lockstep_compile_as_one(lockstep_engine)

add_library(lockstep_avx
  avx/backend.cpp avx/cache_rows.cpp avx/integer_layout.cpp avx/isa_portable.cpp avx/kernels.cpp
  avx/repacked_weights.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(lockstep_avx PRIVATE avx/isa_avx2.cpp avx/isa_avx512.cpp avx/isa_avx512_vnni.cpp)
  # GCC 12 warns about the deliberately undefined vectors in its own AVX-512 header.
  set_source_files_properties(avx/isa_avx512.cpp avx/isa_avx512_vnni.cpp PROPERTIES
    COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(lockstep_avx PRIVATE avx/isa_neon.cpp avx/isa_neon_dotprod.cpp)
endif()
target_compile_options(lockstep_avx PRIVATE ${LOCKSTEP_HOT_CODE})
target_link_libraries(lockstep_avx PUBLIC lockstep_engine PRIVATE OpenMP::OpenMP_CXX)
