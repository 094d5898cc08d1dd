cmake_minimum_required(VERSION 3.22)
project(kvcache LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

# -g1 is enough for line numbers in stacks. Without the prefix map, ccache would hash the build folder's path.
add_compile_options(-O1 "$<$<COMPILE_LANGUAGE:CXX>:-g1;-Wall;-Wextra;-fdebug-prefix-map=${CMAKE_BINARY_DIR}=.>")

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(GTest REQUIRED)

# UCX's own CMake package holds the paths of the machine that built it, so look beside ucx_info instead.
find_program(UCX_INFO ucx_info REQUIRED)
get_filename_component(UCX_PREFIX "${UCX_INFO}/../.." ABSOLUTE)
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h HINTS "${UCX_PREFIX}/include" REQUIRED)
find_library(UCP_LIBRARY ucp HINTS "${UCX_PREFIX}/lib" REQUIRED)
find_library(UCS_LIBRARY ucs HINTS "${UCX_PREFIX}/lib" REQUIRED)

# The CUDA runtime is linked statically and loads the driver on first use, so this also runs where there is none.
add_library(kvcache SHARED
  kvcache/pack.cu
  kvcache/c_api.cpp
  kvcache/cache.cpp
  kvcache/communicator.cpp
  kvcache/layout.cpp
  kvcache/memory.cpp
  kvcache/mpi_transport.cpp
  kvcache/transceiver.cpp
  kvcache/ucx_transport.cpp)
target_include_directories(kvcache PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(kvcache SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} "${UCX_INCLUDE_DIR}")
target_link_libraries(kvcache PUBLIC MPI::MPI_CXX PRIVATE "${UCP_LIBRARY}" "${UCS_LIBRARY}")

add_executable(kvcacheTest
  tests/bandwidth_test.cpp
  tests/checked_cache.cpp
  tests/communicator_test.cpp
  tests/hosts_test.cpp
  tests/main.cpp
  tests/orchestrator.cpp
  tests/orchestrator_test.cpp
  tests/reshard_test.cpp)
target_link_libraries(kvcacheTest PRIVATE kvcache GTest::gtest)
