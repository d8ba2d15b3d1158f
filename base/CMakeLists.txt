# The Python that the program runs becomes strings in it.
set(package ${PROJECT_SOURCE_DIR}/python/lockstep)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${package} ${package}/describing/*.py ${package}/*_sites.py
  ${package}/calls/*.py ${package}/formulas/*.py
  ${package}/patching.py ${package}/chat_templates.py ${package}/dump.py ${package}/replies.py
  ${package}/serving/*.py ${package}/recorders/sglang_dump.py ${package}/recorders/torch_taps.py)
foreach(source ${sources})
  file(READ ${package}/${source} text)
  string(APPEND PYTHON_SOURCES "{\"${source}\", R\"python(${text})python\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${package}/${source})
endforeach()
configure_file(python_sources.cpp.in python_sources.cpp @ONLY)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/python_sources.cpp)
set_source_files_properties(${embedded} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

lockstep_sources(sources *.cpp)
add_library(lockstep_base ${sources} ${embedded})
target_link_libraries(lockstep_base PUBLIC lockstep_common PRIVATE PkgConfig::utf8proc PkgConfig::xxHash)
lockstep_compile_as_one(lockstep_base)
