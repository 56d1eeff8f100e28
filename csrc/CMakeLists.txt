# The table of weight formats. The files of a format NAME are:
#
#   contract/formats/NAME.h        its byte layout, and the arguments of its kernels
#   kernels/formats/NAME/table.h   its kernels, for any ISA
#   core/weights/NAME.cpp          its class, derived from Weight
#
# docs/internals/adding-a-format.md has the steps.
set(formats plain packed compressed quantized)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS core/*.cpp)
add_library(cpu_ops_core STATIC ${core_sources})
target_include_directories(cpu_ops_core PUBLIC . ${CMAKE_CURRENT_BINARY_DIR})

foreach(format ${formats})
  string(APPEND format_lines "CPU_OPS_FORMAT(${format})\n")
  string(APPEND format_includes "#include \"kernels/formats/${format}/table.h\"\n")
endforeach()
file(CONFIGURE OUTPUT formats.inc CONTENT "${format_lines}")
file(CONFIGURE OUTPUT format_kernels.inc CONTENT "${format_includes}")

string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" architecture)
if(CMAKE_OSX_ARCHITECTURES)
  set(architecture "${CMAKE_OSX_ARCHITECTURES}")
endif()
string(REPLACE amd64 x86_64 architecture "${architecture}")
string(REPLACE arm64 aarch64 architecture "${architecture}")

# A square root is then one instruction, with no call of the C library beside it.
set(kernel_flags -fno-math-errno)

# GCC's scheduling before register allocation moves loads earlier. A microkernel has no spare registers to hold them, so
# its accumulators would be spilled.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND kernel_flags -fno-schedule-insns)
endif()

# The isa.cmake of each folder under isa/ calls this once. Of the ISAs that a CPU can run, the highest RANK is chosen.
# VECTOR names the ISA's most derived vector type, which the conformance test instantiates.
macro(cpu_ops_isa name)
  cmake_parse_arguments(isa "" "RANK;ARCH;VECTOR" "FLAGS" ${ARGN})
  if((NOT isa_ARCH OR isa_ARCH STREQUAL architecture) AND (NOT CPU_OPS_ISAS OR "${name}" IN_LIST CPU_OPS_ISAS))
    target_sources(cpu_ops_core PRIVATE isa/${name}/isa.cpp)
    set_source_files_properties(isa/${name}/isa.cpp PROPERTIES COMPILE_OPTIONS "${isa_FLAGS};${kernel_flags}")
    set_property(TARGET cpu_ops_core APPEND PROPERTY ISAS ${name})
    set_target_properties(cpu_ops_core PROPERTIES FLAGS_${name} "${isa_FLAGS}" VECTOR_${name} ${isa_VECTOR})
    list(APPEND isas "/* ${isa_RANK} */ CPU_OPS_ISA(${name})\n")
  endif()
endmacro()

file(GLOB isa_files CONFIGURE_DEPENDS isa/*/isa.cmake)
foreach(isa_file ${isa_files})
  include(${isa_file})
endforeach()
list(SORT isas COMPARE NATURAL ORDER DESCENDING)
list(JOIN isas "" isas)
file(CONFIGURE OUTPUT isas.inc CONTENT "${isas}")

if(CPU_OPS_TORCH)
  add_subdirectory(torch)
endif()
