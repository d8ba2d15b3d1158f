# A toolchain file for 64-bit ARM Linux. scripts/test-arm unpacks the libraries, and names their folder
# in LOCKSTEP_ARM_ROOT.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES LOCKSTEP_ARM_ROOT)
set(CMAKE_SYSROOT ${LOCKSTEP_ARM_ROOT})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind LIBRARY INCLUDE PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()

set(libraries ${CMAKE_SYSROOT}/usr/lib/aarch64-linux-gnu)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CMAKE_SYSROOT})
# Installing OpenBLAS would have linked its files into the usual places; unpacking does not.
set(ENV{PKG_CONFIG_LIBDIR} ${libraries}/pkgconfig:${libraries}/openblas-pthread/pkgconfig)
# Otherwise FindHDF5 asks the host's h5cc.
set(HDF5_C_COMPILER_EXECUTABLE "" CACHE FILEPATH "")

# This CPU has the dot products, and no SVE, which is slow to emulate.
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu neoverse-n1 -L ${CMAKE_SYSROOT}
  -E LD_LIBRARY_PATH=${libraries}/openblas-pthread)
