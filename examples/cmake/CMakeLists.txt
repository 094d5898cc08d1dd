cmake_minimum_required(VERSION 3.20)
project(ring LANGUAGES CXX)

find_package(MPI REQUIRED)
find_package(GTest REQUIRED)

add_library(ring ring.cpp)
target_compile_features(ring PUBLIC cxx_std_17)
target_link_libraries(ring PUBLIC MPI::MPI_CXX)

add_executable(ring_test ring_test.cpp)
target_link_libraries(ring_test PRIVATE ring GTest::gtest)

enable_testing()
add_test(NAME ring_test COMMAND ring_test)
