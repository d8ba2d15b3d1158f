lockstep_sources(sources *.cpp)
add_library(lockstep_model ${sources})
target_link_libraries(lockstep_model
  PUBLIC lockstep_base
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::PCRE2 PkgConfig::utf8proc)
lockstep_compile_as_one(lockstep_model)
