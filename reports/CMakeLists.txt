add_library(lockstep_reports
  cache_report.cpp fault_list.cpp findings.cpp json.cpp model_comparison.cpp site_map.cpp text.cpp wording.cpp)
target_link_libraries(lockstep_reports
  PUBLIC lockstep_common
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::utf8proc)
