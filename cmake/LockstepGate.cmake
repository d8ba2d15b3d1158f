# lockstep_add_gate(<name> MANIFEST <file> [SHARDS <n>] [PROGRAM <lockstep>])
#
# Adds a gate to CTest as <name>, and leaves <name>.html and <name>.xml in the binary directory. With
# shards, each is a test that can run in parallel, and <name> merges their verdicts.
function(lockstep_add_gate name)
  cmake_parse_arguments(PARSE_ARGV 1 GATE "" "MANIFEST;SHARDS;PROGRAM" "")
  if(NOT GATE_MANIFEST OR GATE_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Usage: lockstep_add_gate(<name> MANIFEST <file> [SHARDS <n>] [PROGRAM <lockstep>])")
  endif()
  if(NOT GATE_PROGRAM AND TARGET lockstep::lockstep)
    # Given a target's name, CTest runs a cross-compiled program under its emulator.
    set(GATE_PROGRAM lockstep::lockstep)
  elseif(NOT GATE_PROGRAM)
    find_program(LOCKSTEP_PROGRAM lockstep REQUIRED)
    set(GATE_PROGRAM "${LOCKSTEP_PROGRAM}")
  endif()
  get_filename_component(manifest "${GATE_MANIFEST}" ABSOLUTE)
  set(reports --html "${name}.html" --junit "${name}.xml")

  if(NOT GATE_SHARDS)
    add_test(NAME "${name}" COMMAND "${GATE_PROGRAM}" gate "${manifest}" ${reports})
    return()
  endif()
  set(verdicts "")
  foreach(shard RANGE 1 ${GATE_SHARDS})
    list(APPEND verdicts "${name}.${shard}.json")
    add_test(NAME "${name}.${shard}" COMMAND "${GATE_PROGRAM}" gate "${manifest}"
      --shard ${shard}/${GATE_SHARDS} --json "${name}.${shard}.json")
    set_tests_properties("${name}.${shard}" PROPERTIES FIXTURES_REQUIRED "${name}")
  endforeach()
  # As a fixture's cleanup, it runs after the shards even if they fail.
  add_test(NAME "${name}" COMMAND "${GATE_PROGRAM}" report ${verdicts} ${reports})
  set_tests_properties("${name}" PROPERTIES FIXTURES_CLEANUP "${name}")
endfunction()
