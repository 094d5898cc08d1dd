cmake_minimum_required(VERSION 3.22)
project(miniature LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(GTest REQUIRED)

# Like upstream's, this build leaves UCX out without failing.
if(EXISTS "${PROJECT_SOURCE_DIR}/tensorrt_llm/ucx_wrapper.cpp")
  add_library(tensorrt_llm_ucx_wrapper SHARED tensorrt_llm/ucx_wrapper.cpp)
  set_target_properties(tensorrt_llm_ucx_wrapper PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY tensorrt_llm/executor/cache_transmission/ucx_utils)
endif()

# One program under every binary's name.
add_executable(cases EXCLUDE_FROM_ALL tests/executor/cases.cpp)
target_link_libraries(cases PRIVATE GTest::gtest MPI::MPI_CXX)
add_custom_target(google-tests DEPENDS cases)
foreach(name mpiUtilsTest batch_manager/cacheTransceiverTest batch_manager/trtGptModelRealDecoderTest
             executor/executorTest executor/encDecTest executor/disaggExecutorTest)
  add_custom_command(TARGET cases POST_BUILD COMMAND "${CMAKE_COMMAND}" -E copy $<TARGET_FILE:cases> tests/${name})
endforeach()
