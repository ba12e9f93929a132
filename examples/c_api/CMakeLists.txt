cmake_minimum_required(VERSION 3.16)
project(mamba2 LANGUAGES C)

set(KERNELS ${CMAKE_CURRENT_SOURCE_DIR}/kernels CACHE PATH "What `opspec build --emit c` wrote")
if(NOT EXISTS ${KERNELS}/opspec.h)
  message(FATAL_ERROR "There are no kernels in ${KERNELS}. README.md has the command that builds them.")
endif()
set(BUILD_SHARED_LIBS OFF CACHE BOOL "")  # so that libmamba2 holds the kernels, and stands alone
add_subdirectory(${KERNELS} kernels)

add_library(mamba2 SHARED mamba2.c gpu.c)
target_link_libraries(mamba2 PUBLIC opspec PRIVATE ${CMAKE_DL_LIBS})

add_executable(demo main.c)
target_link_libraries(demo PRIVATE mamba2 m)
set_target_properties(mamba2 demo PROPERTIES C_STANDARD 99)
