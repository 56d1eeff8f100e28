# The stable ABI needs only torch's headers and libtorch_cpu, and nothing of Python.
if(NOT CPU_OPS_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE CPU_OPS_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_library(torch_cpu torch_cpu HINTS ${CPU_OPS_TORCH_DIR}/lib REQUIRED NO_CACHE NO_CMAKE_FIND_ROOT_PATH)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(cpu_ops MODULE ${sources})
target_include_directories(cpu_ops SYSTEM PRIVATE ${CPU_OPS_TORCH_DIR}/include)
target_compile_definitions(cpu_ops PRIVATE TORCH_TARGET_VERSION=0x020d000000000000)  # 2.13
target_link_libraries(cpu_ops PRIVATE cpu_ops_core ${torch_cpu})

# Compiled graphs find the loaded library by its soname, and call its C functions. No other symbol is exported.
if(NOT APPLE)
  target_link_options(cpu_ops PRIVATE LINKER:-soname,libcpu_ops.so
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()

# A compiled graph works only with the build that generated it. A hash of all C++ sources identifies that build.
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS ../*.h ../*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${all_sources})
foreach(source ${all_sources})
  file(READ ${source} text)
  string(SHA256 release "${release}${text}")
endforeach()
string(SUBSTRING ${release} 0 12 release)
file(CONFIGURE OUTPUT release.h CONTENT "inline constexpr const char* kRelease = \"${release}\";\n")
target_include_directories(cpu_ops SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# For `cpu-ops info`. A build that has no repository, as in a container, can name it in the environment.
set(commit "$ENV{CPU_OPS_COMMIT}")
if(NOT commit AND EXISTS ${PROJECT_SOURCE_DIR}/.git)
  execute_process(COMMAND git describe --always --dirty --exclude=* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(NOT commit)
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT COMMIT CONTENT "${commit}\n")

install(TARGETS cpu_ops DESTINATION cpu_ops)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/COMMIT DESTINATION cpu_ops)
