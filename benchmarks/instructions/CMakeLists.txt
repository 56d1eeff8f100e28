cmake_minimum_required(VERSION 3.24)
project(instruction_counts LANGUAGES CXX)

set(CPU_OPS_TORCH OFF CACHE BOOL "")
add_subdirectory(../.. cpu_ops)

add_executable(driver driver.cpp)
target_compile_features(driver PRIVATE cxx_std_20)
target_link_libraries(driver PRIVATE cpu_ops_core)
target_link_options(driver PRIVATE -static)
