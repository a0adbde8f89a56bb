# With outjax's environment active:
#
#     cmake -S examples/cart_pole -B build/cart_pole
#     cmake --build build/cart_pole
#     build/cart_pole/balance
cmake_minimum_required(VERSION 3.16)
project(cart_pole LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Exports again whenever controller.py changes. For a build with no Python, commit the two files.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_custom_command(
  OUTPUT cart_pole.c cart_pole.h
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/controller.py cart_pole.c
  DEPENDS controller.py
  VERBATIM)

add_library(cart_pole cart_pole.c)
target_include_directories(cart_pole PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
if(UNIX)
  target_link_libraries(cart_pole PRIVATE m)
endif()

# For the fastest code, name the robot's processor: -DCMAKE_C_FLAGS=-march=native if it is this one.
add_executable(balance main.cpp)
target_compile_features(balance PRIVATE cxx_std_11)
target_link_libraries(balance PRIVATE cart_pole)
