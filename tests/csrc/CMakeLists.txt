find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp core/*.cpp)
add_executable(kernel_tests ${sources} kernels/conformance_test.cpp)
target_include_directories(kernel_tests PRIVATE .)
target_link_libraries(kernel_tests PRIVATE cpu_ops_core Threads::Threads)
target_compile_options(kernel_tests PRIVATE -O1)  # Higher levels would only make the tests slower to compile.

# The probe is compiled once for each ISA, with that ISA's flags.
get_target_property(isas cpu_ops_core ISAS)
foreach(isa ${isas})
  get_target_property(flags cpu_ops_core FLAGS_${isa})
  get_target_property(vector cpu_ops_core VECTOR_${isa})
  add_library(probe_${isa} OBJECT kernels/probe.cpp)
  target_link_libraries(probe_${isa} PRIVATE cpu_ops_core)
  target_compile_options(probe_${isa} PRIVATE ${flags})
  target_compile_definitions(probe_${isa} PRIVATE ISA=${isa} VECTOR=${vector} HEADER="isa/${isa}/vector.h")
  target_link_libraries(kernel_tests PRIVATE probe_${isa})
  string(APPEND probes "PROBE(${isa})\n")
endforeach()
file(CONFIGURE OUTPUT probes.inc CONTENT "${probes}")
target_include_directories(kernel_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
