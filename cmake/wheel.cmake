# What pip installs beside the Python package.
set_target_properties(lockstep PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep DESTINATION lockstep/bin)
install(FILES harness/capture/lockstep_dump.h DESTINATION lockstep/include)
install(FILES examples/tiny_engine.c DESTINATION lockstep/examples)
