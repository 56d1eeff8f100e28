# The stable ABI needs only torch's headers and libtorch_cpu, and nothing of Python.
if(NOT CPU_OPS_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE CPU_OPS_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_library(torch_cpu torch_cpu HINTS ${CPU_OPS_TORCH_DIR}/lib REQUIRED NO_CACHE NO_CMAKE_FIND_ROOT_PATH)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(cpu_ops MODULE ${sources})
target_include_directories(cpu_ops SYSTEM PRIVATE ${CPU_OPS_TORCH_DIR}/include)
target_compile_definitions(cpu_ops PRIVATE TORCH_TARGET_VERSION=0x020d000000000000)  # 2.13
target_link_libraries(cpu_ops PRIVATE cpu_ops_core ${torch_cpu})
install(TARGETS cpu_ops DESTINATION cpu_ops)
