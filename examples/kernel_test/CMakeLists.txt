cmake_minimum_required(VERSION 3.22)
project(KernelTest LANGUAGES CXX)

find_package(GTest REQUIRED)
find_package(Lockstep 0.1 REQUIRED)

add_executable(kernel_test kernel_test.cpp)
target_link_libraries(kernel_test PRIVATE lockstep::testing GTest::gmock_main)

enable_testing()
add_test(NAME kernel_test COMMAND kernel_test)
