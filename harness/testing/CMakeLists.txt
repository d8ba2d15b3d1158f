# A shared library with one function, so that its users need none of Lockstep's own dependencies.
add_library(lockstep_testing SHARED kernel.cpp)
add_library(lockstep::testing ALIAS lockstep_testing)
set_target_properties(lockstep_testing PROPERTIES EXPORT_NAME testing SOVERSION 1
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_features(lockstep_testing PUBLIC cxx_std_20)
target_include_directories(lockstep_testing PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(lockstep_testing PRIVATE lockstep_harness)
if(APPLE)
  target_link_options(lockstep_testing PRIVATE
    LINKER:-dead_strip_dylibs LINKER:-exported_symbol,__ZN8lockstep7testing5check*)
else()
  target_link_options(lockstep_testing PRIVATE
    LINKER:--as-needed LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()
target_compile_options(lockstep_testing PRIVATE ${LOCKSTEP_COLD_CODE})
