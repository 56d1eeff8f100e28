file(GLOB core_sources CONFIGURE_DEPENDS core/*.cpp)
add_library(cpu_ops_core STATIC ${core_sources})
target_include_directories(cpu_ops_core PUBLIC . PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" architecture)
string(REPLACE amd64 x86_64 architecture "${architecture}")
string(REPLACE arm64 aarch64 architecture "${architecture}")

# Each folder under isa/ calls this once. Of the ISAs that a CPU can run, the highest RANK is chosen.
macro(cpu_ops_isa name)
  cmake_parse_arguments(isa "" "RANK;ARCH" "FLAGS" ${ARGN})
  if(NOT isa_ARCH OR isa_ARCH STREQUAL architecture)
    target_sources(cpu_ops_core PRIVATE isa/${name}/isa.cpp)
    set_source_files_properties(isa/${name}/isa.cpp PROPERTIES COMPILE_OPTIONS "${isa_FLAGS}")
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
