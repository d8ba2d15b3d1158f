# The page's style and script become strings in the program.
file(READ html/page.css PAGE_CSS)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS html/page.css)
# They are joined into one script, which page.js starts.
foreach(part elements levels axes site_map heat_maps breakdowns keys patches depth page)
  file(READ html/${part}.js text)
  string(APPEND PAGE_JS "${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS html/${part}.js)
endforeach()
configure_file(html/assets.cpp.in assets.cpp @ONLY)

lockstep_sources(sources *.cpp)
add_library(lockstep_reports ${sources} ${CMAKE_CURRENT_BINARY_DIR}/assets.cpp)
target_link_libraries(lockstep_reports
  PUBLIC lockstep_common
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::utf8proc)
target_compile_options(lockstep_reports PRIVATE ${LOCKSTEP_COLD_CODE})
lockstep_compile_as_one(lockstep_reports)
