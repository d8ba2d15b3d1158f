set(LOCKSTEP_LLAMA_PREFIX "" CACHE PATH "Where llama.cpp is installed, if not on the usual paths")

# Its own package file also asks for the development files of each of its backends.
find_path(LLAMA_INCLUDE llama.h HINTS ${LOCKSTEP_LLAMA_PREFIX}/include)
foreach(library llama ggml ggml-base)
  find_library(LLAMA_${library} ${library} HINTS ${LOCKSTEP_LLAMA_PREFIX}/lib)
  if(NOT LLAMA_INCLUDE OR NOT LLAMA_${library})
    message(STATUS "libllama was not found, so lockstep-llama is not built")
    return()
  endif()
endforeach()

add_executable(lockstep-llama arguments.cpp choosing_sites.cpp family_recorder.cpp graph_listing.cpp
  graph_recorder.cpp main.cpp recorder.cpp session.cpp steps.cpp)
# From some build on, this takes the place of llama_decode.
file(STRINGS ${LLAMA_INCLUDE}/llama.h has_batch_ext REGEX "llama_batch_ext_init")
if(has_batch_ext)
  target_compile_definitions(lockstep-llama PRIVATE LOCKSTEP_LLAMA_HAS_BATCH_EXT)
endif()
lockstep_compile_as_one(lockstep-llama)
target_include_directories(lockstep-llama SYSTEM PRIVATE ${LLAMA_INCLUDE})
target_link_libraries(lockstep-llama PRIVATE
  lockstep_flags nlohmann_json::nlohmann_json ${LLAMA_llama} ${LLAMA_ggml} ${LLAMA_ggml-base})
# libllama may come with a newer C++ library than the compiler's.
target_link_options(lockstep-llama PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>)
target_compile_options(lockstep-llama PRIVATE ${LOCKSTEP_COLD_CODE})
