lockstep_sources(sources codecs/*.cpp graph/*.cpp ops/*.cpp programs/*.cpp tensor/*.cpp)
add_library(lockstep_reference ${sources})
target_link_libraries(lockstep_reference PUBLIC lockstep_model PRIVATE OpenMP::OpenMP_CXX)
target_compile_options(lockstep_reference PRIVATE ${LOCKSTEP_HOT_CODE})
lockstep_compile_as_one(lockstep_reference)
# So that a loop with a choice in it can be vectorised.
set_source_files_properties(codecs/scheme_rounding.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

lockstep_sources(sources formats/*.cpp)
add_library(lockstep_formats ${sources})
target_link_libraries(lockstep_formats PUBLIC lockstep_reference PRIVATE nlohmann_json::nlohmann_json)
lockstep_compile_as_one(lockstep_formats)

lockstep_sources(sources families/*.cpp import/*.cpp)
add_library(lockstep_import ${sources})
target_link_libraries(lockstep_import PUBLIC lockstep_formats PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(lockstep_import PRIVATE ${LOCKSTEP_COLD_CODE})
lockstep_compile_as_one(lockstep_import)
