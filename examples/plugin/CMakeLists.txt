# This is a standalone project, which uses an installed deepshard.
cmake_minimum_required(VERSION 3.22)
project(spirals LANGUAGES CXX)

find_package(deepshard REQUIRED)
add_library(spirals MODULE spirals.cpp)
target_link_libraries(spirals PRIVATE deepshard::deepshard)
