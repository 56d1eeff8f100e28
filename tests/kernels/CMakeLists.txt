find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kernel_tests ${sources})
target_link_libraries(kernel_tests PRIVATE cpu_ops_core Threads::Threads)
target_compile_options(kernel_tests PRIVATE -O1)  # The reference loops gain nothing from more.
