cmake_minimum_required(VERSION 3.24)
project(simulator LANGUAGES CXX)

set(CPU_OPS_TORCH OFF CACHE BOOL "")
add_subdirectory(../.. cpu_ops)

add_executable(simulator machine.cpp priced_kernels.cpp step.cpp)
target_compile_features(simulator PRIVATE cxx_std_20)
target_link_libraries(simulator PRIVATE cpu_ops_core)
