# A conda environment has its own fmt, OpenSSL and C++ runtime, which do not link with the system's
# libraries. So all libraries come from where the compiler does: its environment, or the system.

# Sets `result` to the conda environment that holds `path`, or to nothing.
function(lockstep_environment_of path result)
  while(path MATCHES "^/." AND NOT IS_DIRECTORY "${path}/conda-meta")
    cmake_path(GET path PARENT_PATH path)
  endwhile()
  if(NOT path MATCHES "^/.")
    set(path "")
  endif()
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

# Keeps those of the listed folders that lie where the compiler does.
function(lockstep_keep_own_folders list_name)
  set(kept "")
  foreach(folder IN LISTS ${list_name})
    lockstep_environment_of("${folder}" environment)
    if(environment STREQUAL LOCKSTEP_CONDA)
      list(APPEND kept "${folder}")
    endif()
  endforeach()
  set(${list_name} "${kept}" PARENT_SCOPE)
endfunction()

# The search for libraries goes between these two. A CMAKE_PREFIX_PATH that is given as an option
# still counts, as that is asked for.
set(lockstep_search_variables PATH CMAKE_PREFIX_PATH PKG_CONFIG_PATH PKG_CONFIG_LIBDIR)
macro(lockstep_search_one_source)
  lockstep_environment_of("${CMAKE_CXX_COMPILER}" LOCKSTEP_CONDA)
  lockstep_keep_own_folders(CMAKE_SYSTEM_PREFIX_PATH)
  foreach(variable ${lockstep_search_variables})
    set(lockstep_saved_${variable} "$ENV{${variable}}")
    string(REPLACE ":" ";" folders "$ENV{${variable}}")
    lockstep_keep_own_folders(folders)
    string(REPLACE ";" ":" folders "${folders}")
    set(ENV{${variable}} "${folders}")
  endforeach()
  if(LOCKSTEP_CONDA)
    list(APPEND CMAKE_PREFIX_PATH "${LOCKSTEP_CONDA}")
    set(ENV{PKG_CONFIG_LIBDIR} "${LOCKSTEP_CONDA}/lib/pkgconfig")
    # Its h5cc and pkg-config are scripts that need the system's tools, and CMake would take the
    # system's libraries from beside those.
    set(ENV{PATH} "${lockstep_saved_PATH}")
    set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
  endif()
endmacro()

macro(lockstep_end_search)
  foreach(variable ${lockstep_search_variables})
    set(ENV{${variable}} "${lockstep_saved_${variable}}")
  endforeach()
  unset(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH)
endmacro()
