# Gives lockstep::lockstep, lockstep::testing, lockstep::dump and lockstep_add_gate().
include(${CMAKE_CURRENT_LIST_DIR}/LockstepTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/LockstepGate.cmake)
