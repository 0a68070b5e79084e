# This is a standalone project: copy this folder anywhere. It uses an installed deepshard, or with
# -DDEEPSHARD_GIT=URL builds one.
cmake_minimum_required(VERSION 3.22)
project(embedding LANGUAGES CXX)

if(DEEPSHARD_GIT)
  include(FetchContent)
  FetchContent_Declare(deepshard GIT_REPOSITORY ${DEEPSHARD_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(deepshard)
else()
  find_package(deepshard REQUIRED)
endif()

add_executable(embedding main.cpp)
target_link_libraries(embedding PRIVATE deepshard::deepshard)
