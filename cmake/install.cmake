include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS lockstep lockstep_testing lockstep_dump EXPORT LockstepTargets
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY harness/testing/lockstep TYPE INCLUDE)
install(FILES harness/capture/lockstep_dump.h TYPE INCLUDE)
set(docs ${CMAKE_INSTALL_DATAROOTDIR}/doc/lockstep)
install(FILES README.md LICENSE DESTINATION ${docs})
install(DIRECTORY docs examples DESTINATION ${docs} PATTERN __pycache__ EXCLUDE)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep)
# A program written against one release works with every later one.
write_basic_package_version_file(LockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT LockstepTargets NAMESPACE lockstep:: DESTINATION ${package})
install(FILES cmake/LockstepConfig.cmake cmake/LockstepGate.cmake
  ${PROJECT_BINARY_DIR}/LockstepConfigVersion.cmake DESTINATION ${package})

set(CPACK_GENERATOR TGZ)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  list(PREPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_NAME lockstep)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Finds where an LLM inference engine goes numerically wrong")
set(CPACK_PACKAGE_DESCRIPTION "Runs an f64 reference beside an optimised path, and names the first
layer, site and head that diverge, and the cause.")
set(CPACK_PACKAGE_CONTACT "The Lockstep project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
