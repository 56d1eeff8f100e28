cmake_minimum_required(VERSION 3.24)
project(cpu_ops LANGUAGES CXX)

option(CPU_OPS_TORCH "Build the torch extension" ON)
option(CPU_OPS_TESTS "Build the kernel tests, which need no torch" OFF)
set(CPU_OPS_ISAS "" CACHE STRING "Build only these ISAs, of which one must be portable")

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "cpu-ops needs GCC 12 or later, but this is ${CMAKE_CXX_COMPILER_VERSION}; set CXX=g++-12")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Only an explicit fma() may fuse, or a result would depend on how its loop was compiled.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)

add_subdirectory(csrc)
if(CPU_OPS_TESTS)
  add_subdirectory(tests/csrc)
endif()
